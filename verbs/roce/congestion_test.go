package roce_test

import (
	"cmp"
	"fmt"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/internal/testkit/simnet"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/roce"
)

const (
	mbit = 1e6 / 8 // bytes a second

	// dataShare is the part of a link's bytes that is data, in packets of 1024.
	dataShare = 1024.0 / (1024 + 16 + 42)
)

// A crowd is connections that move data through a bottleneck as fast as they
// can.
type crowd struct {
	flows    int
	size     int           // of a request; 0 for 64 KiB among all the flows
	stagger  time.Duration // between their starts
	tick     time.Duration // their timers ring only at multiples of this; 0 for exact timers
	link     simnet.Bottleneck
	faults   simnet.Faults
	oneHost  bool // they all come from one host, and not each from its own
	dialLate bool // each connects only when it starts, and so may never see an empty queue
	cramped  bool // the link loses a third of the packets at first

	settle, measure time.Duration
}

// An outcome is what a crowd achieved, once it had settled.
type outcome struct {
	goodput float64 // as a share of what the link can carry
	dropped float64 // as a share of the packets of data
	jain    float64 // the fairness index: 1 if all got the same
}

// flood keeps requests in flight until the queue pair closes, and counts their bytes.
func flood(from, to *end, op verbs.Opcode, size int, moved *atomic.Int64) {
	_, region := to.expose(make([]byte, size))
	wr := at(op, region, 0)
	wr.Flags, wr.SGL = verbs.Signaled, [][]byte{make([]byte, size)}
	wr.Done = func(wc *verbs.WC) {
		if wc.Status == verbs.StatusSuccess {
			moved.Add(int64(size))
			_, _ = from.PostSend(&wr) // it fails once the test closes the queue pair
		}
	}
	for range 64 {
		must(from.PostSend(&wr))
	}
}

func (c crowd) run(t *testing.T, op verbs.Opcode) (o outcome) {
	bubble.Test(t, func(t *testing.T) {
		c.link.Host = netip.MustParseAddr(serverIP)
		n := simnet.New(simnet.Config{MTU: 1500, NearWrap: true, Bottleneck: c.link, Faults: c.faults})
		l := listen(t, n.Provider(serverIP, nil), serverAddr)
		moved := make([]atomic.Int64, c.flows)
		size := cmp.Or(c.size, max(64<<10/c.flows, 4096))
		var ends []*end
		var host verbs.Provider
		join := func(i int) {
			if i == 0 || !c.oneHost {
				host = n.Provider(fmt.Sprint("198.51.100.", i+1), nil)
			}
			client, server := connectWith(t, host, l, verbs.ConnParam{ResponderResources: 16, InitiatorDepth: 16})
			ends = append(ends, client, server)
			if c.tick > 0 {
				roce.CoarsenPacer(client.QP, c.tick)
			}
		}
		if !c.dialLate {
			for i := range c.flows {
				join(i)
			}
		}
		for i := range c.flows {
			if c.dialLate {
				join(i)
			}
			flood(ends[2*i], ends[2*i+1], op, size, &moved[i])
			time.Sleep(c.stagger)
		}
		if c.cramped {
			n.SetFaults(simnet.Faults{Delay: c.faults.Delay, Loss: 0.3})
			time.Sleep(200 * time.Millisecond)
			n.SetFaults(c.faults)
		}
		time.Sleep(c.settle)
		for i := range moved {
			moved[i].Store(0)
		}
		dropped := n.Stats().Dropped
		time.Sleep(c.measure)
		dropped = n.Stats().Dropped - dropped
		var sum, squares float64
		for i := range moved {
			x := float64(moved[i].Load())
			sum, squares = sum+x, squares+x*x
		}
		o.goodput = sum / c.measure.Seconds() / (float64(c.link.Rate) * dataShare)
		o.dropped = float64(dropped) / (float64(dropped) + sum/1024)
		o.jain = sum * sum / (float64(c.flows) * squares)
		for _, e := range ends {
			check(t, e.Err())
		}
	})
	return o
}

func TestBottleneck(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const ms = time.Millisecond
	slow := simnet.Bottleneck{Rate: 100 * mbit, Queue: 64 << 10}
	byQueue, byRate := slow, slow
	byQueue.MarkQueue, byRate.MarkRate = 16<<10, 95*mbit
	near := simnet.Faults{Delay: 30 * time.Microsecond, Jitter: 100 * time.Microsecond}
	far := simnet.Faults{Delay: 10 * ms}
	for _, c := range []struct {
		name string
		crowd
		want outcome // the least goodput and fairness, and the most dropped
	}{
		{"16", crowd{flows: 16, link: slow, faults: near}, outcome{0.95, 0.05, 0.75}},
		{"64", crowd{flows: 64, link: slow, faults: near}, outcome{0.9, 0.14, 0.85}},
		{"latecomers", crowd{flows: 16, stagger: 20 * ms, link: slow, faults: near}, outcome{0.95, 0.05, 0.75}},
		{"marks by queue", crowd{flows: 64, link: byQueue, faults: near}, outcome{0.75, 0.005, 0.85}},
		{"marks by rate", crowd{flows: 64, link: byRate, faults: near}, outcome{0.9, 0.005, 0.8}},
		{"one with marks", crowd{flows: 1, link: byQueue, faults: near}, outcome{0.95, 0, 1}},
		{"swaps", crowd{flows: 1, link: slow, faults: simnet.Faults{Delay: ms / 2, Swap: 0.01}}, outcome{0.95, 0.01, 1}},
		{"loss", crowd{flows: 1, link: slow, faults: simnet.Faults{Delay: ms / 2, Loss: 0.01}}, outcome{0.85, 0.01, 1}},
		{"long and shallow", crowd{flows: 1, link: slow, faults: far}, outcome{0.6, 0.06, 1}},
		{"stalls", crowd{flows: 1, link: slow, faults: simnet.Faults{Delay: ms / 2, Stall: 0.02}, cramped: true}, outcome{0.8, 0.01, 1}},
		{"long and fast", crowd{flows: 1, link: simnet.Bottleneck{Rate: 400 * mbit, Queue: 256 << 10}, faults: far}, outcome{0.85, 0.01, 1}},
	} {
		for _, op := range []verbs.Opcode{verbs.OpWrite, verbs.OpRead} {
			t.Run(fmt.Sprint(c.name, "/", op), func(t *testing.T) {
				c.settle, c.measure = 500*ms, time.Second
				got := c.run(t, op)
				t.Logf("%s: %+.3v", t.Name(), got)
				if got.goodput < c.want.goodput || got.dropped > c.want.dropped || got.jain < c.want.jain {
					t.Errorf("want %+v or better", c.want)
				}
			})
		}
	}
}

// On a real host, the timers of many connections ring together, and their packets
// reach the queue in a burst. A connection whose packets are released by ACKs
// misses those bursts and their losses, and could take much of the link for good.
func TestBottleneckWithCoarseTimers(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const ms = time.Millisecond
	for name, c := range map[string]crowd{
		"8":          {flows: 8},
		"16":         {flows: 16},
		"latecomers": {flows: 16, stagger: 50 * ms, dialLate: true},
	} {
		t.Run(name, func(t *testing.T) {
			c.oneHost, c.tick, c.size = true, ms, 16<<10
			c.link = simnet.Bottleneck{Rate: 100 * mbit, Queue: 64 << 10}
			c.faults.Delay = 30 * time.Microsecond
			c.settle, c.measure = time.Second, 4*time.Second
			got, want := c.run(t, verbs.OpWrite), outcome{0.95, 0.05, 0.8}
			t.Logf("%s: %+.3v", t.Name(), got)
			if got.goodput < want.goodput || got.dropped > want.dropped || got.jain < want.jain {
				t.Errorf("want %+v or better", want)
			}
		})
	}
}
