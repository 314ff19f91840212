package sendq_test

import (
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/sendq"
)

const mib = 1 << 20

// A path is a queue pair that sends a byte each nanosecond, on simulated time, and
// completes a request one round trip after its last byte.
type path struct {
	verbs.QP
	owner
	q         sendq.Queue
	roundTrip time.Duration
	free      time.Time // when the wire has sent all that was posted
	due       []posted
	written   uint64 // the address after the last Write
	disorder  bool
	overTCP   bool // only a Read waits for the round trip
}

type posted struct {
	at   time.Time
	done func(*verbs.WC)
}

func newPath(roundTrip time.Duration) *path {
	p := &path{roundTrip: roundTrip}
	p.q.Init(&p.owner, p, nil, observe.New(observe.Settings{}, observe.Source{}).Open(p, nil, new(observe.Counters)))
	p.q.Start()
	return p
}

func (*path) Info() verbs.Info {
	return verbs.Info{Provider: memlink.New(), Caps: verbs.Caps{SendDepth: 512}}
}

func (p *path) PostSend(wr *verbs.SendWR) (*verbs.SendWR, error) {
	for ; wr != nil; wr = wr.Next {
		if now := time.Now(); p.free.Before(now) {
			p.free = now
		}
		size := len(wr.SGL[0])
		p.free = p.free.Add(time.Duration(size))
		if wr.Op == verbs.OpWrite {
			p.disorder = p.disorder || wr.RemoteAddr != p.written
			p.written += uint64(size)
		}
		if wr.Flags&verbs.Signaled != 0 {
			at := p.free
			if !p.overTCP || wr.Op == verbs.OpRead {
				at = at.Add(p.roundTrip)
			}
			p.due = append(p.due, posted{at, wr.Done}) // step keeps them in order
		}
	}
	return nil, nil
}

type waiter func(ok bool)

func (w waiter) Completed(ok bool) { w(ok) }

// reply posts a Send, behind a Write of data to addr if there is any.
func (p *path) reply(t *testing.T, data []byte, addr uint64, sent waiter) {
	if data != nil {
		write := p.q.New(verbs.OpWrite, trace.Write)
		write.RemoteAddr = addr
		write.SetBuffer(data)
		p.q.Push(write, nil)
	}
	send, _, err := p.q.NewSend(100)
	if err != nil {
		t.Fatal(err)
	}
	send.Waiter = sent
	p.q.Push(send, nil)
	p.q.Post()
}

func (p *path) step() {
	next := p.due[0]
	p.due = p.due[1:]
	time.Sleep(time.Until(next.at))
	next.done(new(verbs.WC))
}

// A stream of 1 MiB replies runs beside one small reply at a time.
func TestMeter(t *testing.T) {
	for name, c := range map[string]struct {
		roundTrip, maxWait time.Duration
		depth              int
	}{
		"short path":                      {10 * time.Microsecond, 500 * time.Microsecond, 4},
		"longer path":                     {500 * time.Microsecond, 600 * time.Microsecond, 8},
		"long path, where metering rests": {5 * time.Millisecond, 40 * time.Millisecond, 32},
	} {
		t.Run(name, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				const total, settled = 400 * mib, 100 * mib
				var (
					p, data, start = newPath(c.roundTrip), make([]byte, mib), time.Now()
					pushed, ended  uint64
					open           int
					longest        time.Duration
					large, small   func()
				)
				large = func() {
					pushed, open = pushed+mib, open+1
					end := pushed
					p.reply(t, data, end-mib, func(ok bool) {
						open--
						if !ok {
							return
						}
						if p.written < end {
							t.Fatal("a Send went ahead of its Write")
						}
						ended = end
						large()
					})
				}
				small = func() {
					asked := time.Now()
					p.reply(t, nil, 0, func(ok bool) {
						if ended > settled {
							longest = max(longest, time.Since(asked)-c.roundTrip)
						}
						if ok {
							small()
						}
					})
				}
				for range c.depth {
					large()
				}
				small()
				for ended < total {
					p.step()
				}
				if busy := total / float64(time.Since(start)); busy < 0.9 || longest > c.maxWait || p.disorder {
					t.Errorf("the wire was busy %.2f of the time, a small reply waited %v, and disorder is %v", busy, longest, p.disorder)
				}
				if p.q.Close(); open != 0 {
					t.Errorf("Close left %d replies waiting", open)
				}
			})
		})
	}
}

func TestMeterKeepsTheRateOfReadsAndWrites(t *testing.T) {
	for _, roundTrip := range []time.Duration{10 * time.Microsecond, 400 * time.Microsecond, 900 * time.Microsecond, 20 * time.Millisecond} {
		bubble.Test(t, func(t *testing.T) {
			const total = 2000
			p, data, start := newPath(roundTrip), make([]byte, mib), time.Now()
			p.overTCP = true
			ended := 0
			end := waiter(func(bool) { ended++ })
			for pushed := 0; ended < total; p.step() {
				for ; pushed < ended+64; pushed += 2 {
					p.reply(t, data, 0, end)
					read := p.q.New(verbs.OpRead, trace.Read)
					read.SetBuffer(data)
					read.Waiter = end
					p.q.Push(read, nil)
					p.q.Post()
					p.reply(t, nil, 0, func(bool) {})
				}
			}
			if busy := total * mib / float64(time.Since(start)); busy < 0.9 {
				t.Errorf("with a round trip of %v, the wire was busy %.2f of the time", roundTrip, busy)
			}
		})
	}
}

func TestRepliesToBulkWritesAreNotSmall(t *testing.T) {
	p, data := newPath(0), make([]byte, mib)
	for i := range uint64(8) {
		p.reply(t, data, i*mib, func(bool) {})
		p.reply(t, data, i*mib, func(bool) {})
		send, _, _ := p.q.NewSend(100)
		send.Pulled = mib
		p.q.Push(send, nil)
		p.q.Post()
	}
	if p.written != 16*mib {
		t.Errorf("%d bytes were posted at once", p.written)
	}
}

func TestBulkAloneIsNotCut(t *testing.T) {
	p, data := newPath(0), make([]byte, mib)
	p.reply(t, nil, 0, func(bool) {})
	for i := range uint64(40) {
		p.reply(t, data, i*mib, func(bool) {})
	}
	if p.written != 40*mib {
		t.Errorf("%d bytes were posted at once", p.written)
	}
}
