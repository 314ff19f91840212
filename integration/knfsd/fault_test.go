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
		for _, fault := range []struct{ name, script string }{
			{"Restart", "knfsd restart"},
			{"DeletedLink", "relink"},
		} {
			for _, copy := range []struct {
				name, counter string
				run           func(*testing.T, []byte, string, ...string) report
			}{{"Put", "rx_bytes", c.put}, {"Get", "tx_bytes", c.get}} {
				t.Run(fault.name+"/"+copy.name, func(t *testing.T) {
					// The fault strikes once 4 MiB have crossed the link.
					striker := g.Start(t, `
						renice -n -20 $$
						counter=/sys/class/net/eth0/statistics/%s
						read start <$counter
						echo armed
						until read now <$counter; ((now - start > 4 << 20)); do sleep 0.02; done
						%s`, copy.counter, fault.script)
					striker.WaitFor(t, "armed")
					r := copy.run(t, data, c.remote("file"))
					striker.Success(t)
					t.Logf("%+v", r)
					if r.Stats.Reconnects == 0 {
						t.Error("the copy never reconnected")
					}
				})
			}
		}
	})
}
