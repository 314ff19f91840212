package simulation

import (
	"math/rand/v2"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/faulty"
	"github.com/xprtrdma/xprtrdma/internal/testkit/simnet"
)

// A scenario is all that a run does, chosen before it starts.
type scenario struct {
	seed           uint64
	network        *simnet.Config // nil for memlink
	onTCP          bool           // on pipes, in place of either provider
	ipv6           bool
	latency        time.Duration // the most, for each request and completion
	client, server faulty.Config
	credits        int // the server's
	clientCredits  int
	inline         int
	connections    int
	reconnects     int
	tightBudget    bool
	traced         bool
	calls          []plan
	events         map[int]event // by the number of the step, over both sides
}

// A plan describes one call.
type plan struct {
	after        time.Duration // the call before
	args         []int         // the lengths of its opaques
	result       int
	argsInMsg    bool // rather than in Payloads
	noSink       bool
	slack        int // in MaxReply
	procedure    uint32
	handling     time.Duration
	deadline     time.Duration
	blocking     bool
	atMostOnce   bool
	hooked       bool // it has BeforeSend and Settled
	ownersBuffer bool // the handler's result is not from Response.Alloc
}

// An event is what happens at a step.
type event uint8

const (
	failStep event = iota + 1
	resetConn
	cancelOldest
	cancelNewest
	cancelAll
	stallQueue
	cutLink
	closeClient
	closeServer
	shutDownServer
)

func (e event) String() string {
	return [...]string{
		"nothing", "failStep", "resetConn", "cancelOldest", "cancelNewest", "cancelAll",
		"stallQueue", "cutLink", "closeClient", "closeServer", "shutDownServer",
	}[e]
}

func (e event) cancels() bool { return e >= cancelOldest && e <= cancelAll }

// maxSize is the longest opaque.
const maxSize = 12000

func oneOf[T any](r *rand.Rand, values ...T) T { return values[r.IntN(len(values))] }

func upTo(r *rand.Rand, d time.Duration) time.Duration { return time.Duration(r.Int64N(int64(d) + 1)) }

func newScenario(seed uint64) *scenario {
	r := rand.New(rand.NewPCG(seed, 1))
	oneIn := func(n int) bool { return r.IntN(n) == 0 }
	s := &scenario{
		seed:          seed,
		latency:       oneOf(r, 0, 20*time.Microsecond, 20*time.Microsecond, time.Millisecond),
		credits:       oneOf(r, 1, 2, 4, 8),
		clientCredits: oneOf(r, 1, 4, 16, 16),
		inline:        oneOf(r, 1024, 1024, 2048),
		connections:   oneOf(r, 1, 1, 1, 2),
		reconnects:    oneOf(r, forever, forever, forever, 2, never),
		tightBudget:   oneIn(3),
		traced:        oneIn(8),
		events:        map[int]event{},
	}
	if s.onTCP = seed%6 == 2; seed%2 == 1 {
		s.ipv6, s.network = oneIn(3), newNetwork(r)
		s.network.NoChecksum = s.ipv6 && oneIn(2) // over IPv4 the ICRC alone is too weak to assert on
	}
	s.client = faulty.Config{
		SendDepth: oneOf(r, 0, 0, 1, 3, 8, 24), RecvDepth: oneOf(r, 0, 0, 14), MaxMap: oneOf(r, 0, 0, 2500, 4096),
		NoDetach: oneIn(3), NoRemoteInvalidation: oneIn(3), SameKey: oneIn(4),
	}
	s.client.KeysRecur = s.client.NoDetach && s.client.SameKey
	s.server = faulty.Config{SendDepth: oneOf(r, 0, 0, 1, 2, 8), RecvDepth: oneOf(r, 0, 0, 14)}
	s.client.Lend, s.server.Lend = seed&2 != 0, seed&4 != 0

	for range 1 + r.IntN(14) {
		s.calls = append(s.calls, newPlan(r, s.inline))
	}
	kinds := []event{cancelOldest, cancelNewest, cancelAll}
	if !oneIn(4) {
		kinds = append(kinds, failStep, failStep, failStep, failStep, resetConn, resetConn, stallQueue, cutLink,
			oneOf(r, failStep, closeClient, closeServer, shutDownServer))
	}
	for range r.IntN(6) {
		s.events[r.IntN(20*len(s.calls))] = oneOf(r, kinds...)
	}
	return s
}

func newNetwork(r *rand.Rand) *simnet.Config {
	chance := func() float64 { return oneOf(r, 0, 0, 0.02, 0.08) }
	return &simnet.Config{
		Seed: r.Uint64(), MTU: oneOf(r, 1500, 9000), NearWrap: r.IntN(2) == 0, RefuseGSO: r.IntN(8) == 0,
		Faults: simnet.Faults{
			Loss: chance(), Duplicate: chance(), Reorder: chance(), Corrupt: chance(), Full: chance(),
			Delay: oneOf(r, 5*time.Microsecond, 100*time.Microsecond, 2*time.Millisecond), Jitter: oneOf(r, 0, 50*time.Microsecond),
		},
	}
}

func newPlan(r *rand.Rand, inline int) plan {
	size := func() int { return oneOf(r, 0, r.IntN(64), inline-r.IntN(160), r.IntN(4000), r.IntN(maxSize)) }
	p := plan{
		after:        upTo(r, oneOf(r, 0, 0, 100*time.Microsecond, 5*time.Millisecond)),
		result:       size(),
		argsInMsg:    r.IntN(5) == 0,
		noSink:       r.IntN(4) == 0,
		slack:        oneOf(r, 0, 0, inline-80-4*r.IntN(16), 3000),
		procedure:    oneOf(r, procInline, procInline, procSlow, procSlow, procCallBack),
		handling:     upTo(r, oneOf(r, 0, 200*time.Microsecond, 5*time.Millisecond, 5*time.Millisecond, 300*time.Millisecond)),
		deadline:     upTo(r, oneOf(r, 0, 0, 0, 0, 0, 300*time.Microsecond, 10*time.Millisecond)),
		blocking:     r.IntN(2) == 0,
		atMostOnce:   r.IntN(6) == 0,
		ownersBuffer: r.IntN(2) == 0,
		hooked:       r.IntN(3) == 0,
	}
	for range oneOf(r, 0, 1, 1, 1, 2) {
		p.args = append(p.args, size())
	}
	return p
}

// has reports whether any of the scenario's events passes the test.
func (s *scenario) has(test func(event) bool) bool {
	for _, e := range s.events {
		if test(e) {
			return true
		}
	}
	return false
}
