//go:build lab

package ibv_test

import (
	"bytes"
	"crypto/rand"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/internal/testkit/rxewindows"
	"github.com/xprtrdma/xprtrdma/verbs/ibv"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

// export gives knfsd a file of random bytes, and returns them.
func export(t *testing.T, name string, size int) []byte {
	data := make([]byte, size)
	rand.Read(data)
	must(t, os.WriteFile("/export/"+name, data, 0o644))
	t.Cleanup(func() { os.Remove("/export/" + name) })
	return data
}

// readInto reads a whole file from knfsd in each registration mode, and checks it.
func readInto(t *testing.T, host, name string, buf, want []byte) {
	providers := []*ibv.Provider{ibv.New(nil), ibv.New(nil)}
	rxewindows.Allow(providers[1])
	for _, p := range providers {
		fsys, err := nfs.Mount(t.Context(), "nfs://"+host+"/export?vers=3", &nfs.Config{Provider: p})
		must(t, err)
		defer fsys.Close()
		file, err := fsys.Open(t.Context(), name)
		must(t, err)
		clear(buf)
		if n, err := file.ReadAt(buf, 0); err != nil || !bytes.Equal(buf[:n], want) {
			t.Errorf("read %d of %d bytes, or the wrong ones: %v", n, len(want), err)
		}
	}
}

// Linux will not pin a shared mapping of a file on ext4 for writing.
func TestReadIntoMappedFile(t *testing.T) {
	inGuests(t, func(t *testing.T, g *lab.Guest) {
		const size = 1<<20 + 8192
		file, err := os.CreateTemp("/root", "")
		must(t, err)
		defer os.Remove(file.Name())
		defer file.Close()
		var volume unix.Statfs_t
		if must(t, unix.Statfs(file.Name(), &volume)); volume.Type != unix.EXT4_SUPER_MAGIC {
			t.Fatalf("%s is not on ext4", file.Name())
		}
		must(t, file.Truncate(size))
		mapped, err := unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		must(t, err)
		defer func() { must(t, unix.Munmap(mapped)) }()
		readInto(t, g.Addr, "mapped", mapped, export(t, "mapped", size))
	})
}

// Version 3 asks for MOUNT at the address that the RDMA connection reports.
func TestLinkLocalAddress(t *testing.T) {
	inGuests(t, func(t *testing.T, g *lab.Guest) {
		g.Run(t, "ip addr add fe80::77/64 dev eth0 nodad")
		defer g.Run(t, "ip addr del fe80::77/64 dev eth0")
		readInto(t, "[fe80::77%25eth0]", "near", make([]byte, 10_000), export(t, "near", 10_000))
	})
}
