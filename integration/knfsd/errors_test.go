//go:build lab

package knfsd_test

import (
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/lab"
)

func TestErrors(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		c := newClient(t, g)
		dir := lab.TempDir(t)
		local := filepath.Join(dir, "copy")
		// fails wants status 1 and one line that has both subject and cause.
		fails := func(t *testing.T, subject, cause string, args ...string) {
			out, status := c.start(t, args...).Wait(t)
			t.Log(out)
			if status != 1 || strings.Contains(out, "\n") || !strings.Contains(out, subject) || !regexp.MustCompile("(?i)"+cause).MatchString(out) {
				t.Errorf("got status %d; want 1, and one line with %q and /%s/", status, subject, cause)
			}
			if left, err := os.ReadDir(dir); err != nil || len(left) > 0 {
				t.Errorf("it left %v behind (%v)", left, err)
			}
		}
		t.Run("WrongHost", func(t *testing.T) {
			vacant := strings.TrimSuffix(c.Addr, "2") + "9" // on the lab's own link
			fails(t, vacant, "no route|unreachable|no answer|link address", vacant, "-c", "1")
		})
		t.Run("ClosedPort", func(t *testing.T) { fails(t, c.Addr+":20050", "refused", c.Addr+":20050", "-c", "1") })
		t.Run("NoExport", func(t *testing.T) { fails(t, "/etc", "export", "nfs", "get", c.Addr+":/etc/hosts", local) })
		t.Run("NoFile", func(t *testing.T) { fails(t, "absent", "no such file", "nfs", "get", c.remote("absent"), local) })
		t.Run("NoLocalFile", func(t *testing.T) { fails(t, local, "no such file", "nfs", "put", local, c.remote("file")) })
		if c.provider == "roce" {
			t.Run("PortInUse", func(t *testing.T) {
				other, err := net.ListenPacket("udp", c.Host+":4791")
				if err != nil {
					t.Fatal(err)
				}
				defer other.Close()
				fails(t, "4791", "in use", c.Addr, "-c", "1")
			})
		}
	})
}
