//go:build lab

package knfsd_test

import (
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/lab"
)

func TestLoss(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		c, data := newClient(t, g), noise(4<<20+1)
		stop := g.Drop(t, 5)
		put, get := c.put(t, data, c.remote("file")), c.get(t, data, c.remote("file"))
		dropped := stop()
		t.Logf("%d packets dropped; put %+v; get %+v", dropped, put, get)
		if dropped == 0 {
			t.Error("no packet was dropped")
		}
	})
}

func TestFaultDuringCopy(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		c, data := newClient(t, g), noise(48<<20+1)
		// The order matters. After a restart that a client had dialled into,
		// deleting siw's link has hung Linux 6.12 in cma_remove_one.
		for _, fault := range []string{"relink", "knfsd restart"} {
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
		r := copy()
		striker.Success(t)
		t.Logf("%+v", r)
		if r.Stats.Reconnects > 0 {
			return
		}
	}
	t.Error("no copy had to reconnect")
}
