//go:build lab

package knfsd_test

import (
	"bytes"
	"crypto/md5"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/lab"
)

// noise returns bytes that differ for each size.
func noise(size int) []byte {
	b := make([]byte, 0, size+8)
	for r := rand.NewPCG(uint64(size), 0); len(b) < size; {
		b = binary.LittleEndian.AppendUint64(b, r.Uint64())
	}
	return b[:size]
}

// checkFile compares a file in c.dir with want, by a checksum made in the guest.
// MD5 is the quickest good one under emulation.
func (c *client) checkFile(t *testing.T, name string, want []byte) {
	t.Helper()
	if got, sum := c.Run(t, "md5sum <%s/%s", c.dir, name), fmt.Sprintf("%x", md5.Sum(want)); !strings.HasPrefix(got, sum) {
		t.Fatalf("the guest's checksum of %d bytes is %s, want %s", len(want), got, sum)
	}
}

// put copies data to the file in c.dir that remote names.
func (c *client) put(t *testing.T, data []byte, remote string, flags ...string) report {
	t.Helper()
	local := filepath.Join(lab.TempDir(t), "source")
	if err := os.WriteFile(local, data, 0o644); err != nil {
		t.Fatal(err)
	}
	r := c.rpcping(t, append([]string{"nfs", "put", local, remote}, flags...)...)
	c.checkFile(t, filepath.Base(remote), data)
	return r
}

// get copies remote to a local file, which must then hold want.
func (c *client) get(t *testing.T, want []byte, remote string, flags ...string) report {
	t.Helper()
	local := filepath.Join(lab.TempDir(t), "copy")
	r := c.rpcping(t, append([]string{"nfs", "get", remote, local}, flags...)...)
	if got, err := os.ReadFile(local); err != nil || !bytes.Equal(got, want) {
		t.Fatalf("%d bytes came back as %d others (%v)", len(want), len(got), err)
	}
	return r
}

func TestCopy(t *testing.T) {
	eachClient(t, func(t *testing.T, c *client) {
		// The sizes fall, so each put also has to cut the file before it short.
		copyAll := func(t *testing.T, remote string, largest int) {
			for _, size := range []int{largest, 1<<20 + 1, 4097, 1, 0} {
				data := noise(size)
				put, get := c.put(t, data, remote), c.get(t, data, remote)
				if n := put.Stats.Reconnects + get.Stats.Reconnects; n != 0 {
					t.Errorf("%d bytes: %d reconnects", size, n)
				}
				if size == largest {
					t.Logf("%d MiB: put in %.1f s, get in %.1f s", size>>20, put.Seconds, get.Seconds)
				}
			}
		}
		// roce cuts packets and checks them itself, so only there does the link bear on long copies.
		largest := 4 << 20
		if c.provider == "roce" {
			largest = 64 << 20
		}
		t.Run("IPv4", func(t *testing.T) { copyAll(t, c.remote("file"), 64<<20) })
		t.Run("IPv6", func(t *testing.T) { copyAll(t, "["+c.Addr6+"]:"+c.dir+"/file", largest) })
		t.Run("MTU1500", func(t *testing.T) {
			c.SetMTU(t, 1500)
			copyAll(t, c.remote("file"), largest)
		})
	})
}
