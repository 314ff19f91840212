//go:build lab

package knfsd_test

import (
	"fmt"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/lab"
)

func TestLoss(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		c, data := newClient(t, g), noise(4<<20+1)
		stop := g.Drop(t, 5)
		if g.Driver == "rxe" {
			defer duplicate(t, g, 10)()
		}
		put, get := c.put(t, data, c.remote("file")), c.get(t, data, c.remote("file"))
		dropped := stop()
		t.Logf("%d packets dropped; put %+v; get %+v", dropped, put, get)
		if dropped == 0 {
			t.Error("no packet was dropped")
		}
		// The kernel warns of a confused queue pair only once, but ends its connection each time.
		if g.Driver == "rxe" && put.Stats.Reconnects+get.Stats.Reconnects > 0 {
			t.Error("a connection did not survive")
		}
	})
}

// duplicate has percent of the RoCE packets in each direction arrive twice, until
// stop is called. They draw the answers that otherwise only a rare run of losses does.
func duplicate(t *testing.T, g *lab.Guest, percent int) (stop func()) {
	nft := func(command string) string {
		out, err := exec.Command("nft", command).CombinedOutput()
		if err != nil {
			t.Fatalf("nft %s: %v: %s", command, err, out)
		}
		return string(out)
	}
	some := fmt.Sprint("udp dport 4791 numgen random mod 100 < ", percent)
	nft(fmt.Sprintf(`table ip twice {
		chain from_guest { type filter hook prerouting priority 0; iifname != lo ip saddr %[1]s %[3]s dup to %[2]s device lo; }
		chain to_guest { type filter hook output priority 0; ip daddr %[1]s %[3]s dup to %[1]s; }
		chain arrived { type filter hook input priority 0; iifname lo ip saddr %[1]s counter; }
	}`, g.Addr, g.Host, some))
	return func() {
		listing := nft("list chain ip twice arrived")
		nft("delete table ip twice")
		if strings.Contains(listing, "counter packets 0 ") {
			t.Error("no packet arrived twice")
		}
	}
}

func TestFaultDuringCopy(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		c, data := newClient(t, g), noise(48<<20+1)
		// Deleting a link under a busy knfsd can hang the kernel on siw. On rxe,
		// after a restart, it can leave knfsd not listening.
		faults := []string{"relink", "knfsd restart"}
		if g.Driver == "siw" {
			faults = faults[1:]
			// Stopped in the middle of a Read, knfsd can destroy its queue pair with its own MRs still out.
			g.AllowWarning("ib_destroy_qp_user", "svc_rdma_free", "nfsd_destroy_serv")
		}
		for _, fault := range faults {
			t.Run(fault+"/put", func(t *testing.T) {
				c.strike(t, fault, "rx_bytes", func() report { return c.put(t, data, c.remote("file")) })
			})
			t.Run(fault+"/get", func(t *testing.T) {
				c.strike(t, fault, "tx_bytes", func() report { return c.get(t, data, c.remote("file")) })
			})
		}
	})
}

// strike runs a fault in the guest once copy has added 2 MiB to one of the
// link's counters. If the copy ends before the fault bites, it tries again.
func (c *client) strike(t *testing.T, fault, counter string, copy func() report) {
	for range 5 {
		striker := c.Start(t, `
			renice -n -20 $$
			counter=/sys/class/net/eth0/statistics/%s
			read start <$counter
			echo armed
			until read now <$counter; ((now - start > 2 << 20)); do sleep 0.02; done
			%s`, counter, fault)
		striker.WaitFor(t, "armed")
		// The client is kept out until the fault is over, to spare siw a
		// connection while its listener is going away.
		release := c.HoldRedials(t)
		var struck sync.WaitGroup
		struck.Go(func() {
			select {
			case <-striker.Done():
				release()
			case <-t.Context().Done():
			}
		})
		t.Cleanup(struck.Wait)
		r := copy()
		striker.Success(t)
		release()
		t.Logf("%+v", r)
		if r.Stats.Reconnects > 0 {
			return
		}
	}
	t.Error("no copy had to reconnect")
}
