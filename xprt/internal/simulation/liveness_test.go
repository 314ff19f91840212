package simulation

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/internal/testkit/faulty"
	"github.com/xprtrdma/xprtrdma/internal/testkit/simnet"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

const (
	// healthyBound is how long a call that the server answers at once may take,
	// whatever the others do.
	healthyBound = 20 * time.Second

	// repeatEvery is how often a TCP client repeats a call that has no reply.
	repeatEvery = 15 * time.Second

	// resendAfter is how long our client waits before it repeats a call that asks for that.
	resendAfter = time.Minute

	maxSlow      = 20 * time.Second
	maxLiveStuck = 3 // calls of one client that are not healthy and have no deadline
	maxMessage   = 16 << 10
)

// A route is the way from the clients to the origin, which is the server that runs the calls.
type route uint8

const (
	direct    route = iota // RDMA all the way
	intoRDMA               // TCP clients, a stream.ToRDMA, and an RDMA origin
	outOfRDMA              // RDMA clients, a stream.ToTCP, and a TCP origin
	onTCP                  // TCP all the way
	routeCount
)

// A fate is what the origin does with a call.
type fate uint8

const (
	healthy    fate = iota
	slow            // runs for a while, and its repeats are dropped meanwhile
	dropped         // is dropped the first time that it comes
	unanswered      // is dropped every time
)

// A job is one call of a liveness scenario. Its XID is its index.
type job struct {
	client    int
	at        time.Duration // when it is made
	fate      fate
	handling  time.Duration
	deadline  time.Duration
	size      int // of its argument, which is also its result
	callsBack bool
	resends   bool // it has ResendAfter
}

// A rogue is a TCP client that makes many calls, and then misbehaves.
type rogue struct {
	at      time.Duration
	leaves  bool // with its calls unanswered; otherwise it reads no reply
	stalled bool // it stops inside a record
}

// A livenessScenario is all that a liveness run does, chosen before it starts.
type livenessScenario struct {
	seed        uint64
	route       route
	onRoCE      bool
	noDetach    bool
	credits     int
	clients     int
	connections int
	reconnects  int
	jobs        []job
	rogues      []rogue
	cuts        []time.Duration // when all of the origin's connections are cut
}

func newLivenessScenario(seed uint64) *livenessScenario {
	r := rand.New(rand.NewPCG(seed, 3))
	s := &livenessScenario{
		seed: seed, route: route(r.IntN(int(routeCount))), onRoCE: seed%2 == 1, noDetach: r.IntN(4) == 0,
		credits: oneOf(r, 4, 8, 64), clients: 1 + r.IntN(2), connections: oneOf(r, 1, 1, 2), reconnects: forever,
	}
	when := func() time.Duration { return upTo(r, oneOf(r, 0, 10*time.Millisecond, 3*time.Second, 70*time.Second)) }
	size := func() int { return oneOf(r, 0, r.IntN(64), r.IntN(64), 1500+r.IntN(4000)) }
	calm := r.IntN(5) == 0
	for client := range s.clients {
		for range 1 + r.IntN(4) {
			s.jobs = append(s.jobs, job{client: client, at: when(), size: size(), callsBack: r.IntN(3) == 0, handling: upTo(r, 5*time.Millisecond)})
		}
		if r.IntN(6) == 0 { // a burst, with callbacks in the thick of it
			at := when()
			for range 20 + r.IntN(40) {
				s.jobs = append(s.jobs, job{client: client, at: at, callsBack: r.IntN(8) == 0})
			}
		}
		if calm {
			continue
		}
		stuck := func() job {
			return job{client: client, at: when(), size: size(), fate: oneOf(r, slow, slow, dropped, unanswered), handling: upTo(r, oneOf(r, 300*time.Millisecond, maxSlow)), resends: r.IntN(2) == 0}
		}
		for range r.IntN(maxLiveStuck + 1) {
			s.jobs = append(s.jobs, stuck())
		}
		if s.route != intoRDMA { // On TCP there is no way to cancel a call.
			j := stuck()
			j.deadline = 1 + upTo(r, 200*time.Millisecond)
			for range oneOf(r, 0, 1, min(s.credits, 8)) {
				s.jobs = append(s.jobs, j)
			}
		}
	}
	if calm {
		return s
	}
	for range r.IntN(3) {
		// Most cuts come while some call is running.
		s.cuts = append(s.cuts, oneOf(r, s.jobs...).at+upTo(r, oneOf(r, 5*time.Millisecond, time.Second)))
	}
	if s.route == intoRDMA {
		for range oneOf(r, 0, 0, 1, 5) {
			s.rogues = append(s.rogues, rogue{at: when(), leaves: r.IntN(2) == 0, stalled: r.IntN(4) == 0})
		}
	}
	return s
}

// calm reports whether nothing in the scenario may cost a connection.
func (s *livenessScenario) calm() bool {
	for _, j := range s.jobs {
		if j.fate != healthy {
			return false
		}
	}
	return len(s.cuts)+len(s.rogues) == 0
}

// bound returns how long a call may take, or 0 if the origin need never answer it.
func (s *livenessScenario) bound(j job) time.Duration {
	switch {
	case j.deadline > 0:
		return j.deadline + maxCancelTime
	case j.fate == healthy:
		return healthyBound
	case j.fate == slow: // A repeat's wait doubles, so the last may come as late again.
		return healthyBound + 3*j.handling + repeatEvery
	case j.fate == dropped && s.route == intoRDMA:
		return healthyBound + 2*repeatEvery
	case j.fate == dropped && j.resends: // If a cut hid the first sending, the second is dropped.
		return healthyBound + 3*resendAfter
	}
	return 0
}

// A livenessRun is a liveness scenario being played.
type livenessRun struct {
	*livenessScenario
	ctx                    context.Context // ends when all that is due has happened
	clientSide, serverSide *faulty.Provider
	origin                 *origin
	cut                    func()
	dial                   func() (caller, error)
	tcpFront               *pipeListener
	closers                []func() error
	background             sync.WaitGroup

	mu       sync.Mutex
	problems []error
	slowest  time.Duration // of the healthy calls
}

// A caller makes calls: a client of either kind, or a server on its backchannel.
type caller interface {
	RoundTrip(context.Context, *xprt.Call) (*xprt.Reply, error)
	Close() error
}

func (r *livenessRun) problem(format string, args ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.problems = append(r.problems, fmt.Errorf(format, args...))
}

func (r *livenessRun) err() error { return errors.Join(r.problems...) }

// playLiveness runs a scenario in a bubble of its own.
func playLiveness(t *testing.T, s *livenessScenario) (r *livenessRun) {
	r = &livenessRun{livenessScenario: s}
	defer func() {
		if p := recover(); p != nil { // the bubble's, if goroutines are left
			r.problem("%v", p)
		}
	}()
	bubble.Test(t, func(*testing.T) { r.play() })
	return r
}

func (r *livenessRun) play() {
	ctx, stop := context.WithCancel(context.Background())
	r.ctx, r.origin = ctx, newOrigin(r)
	defer r.close(stop)
	if err := r.build(); err != nil {
		r.problem("setting up: %v", err)
		return
	}
	clients := make([]caller, r.clients)
	for i := range clients {
		var err error
		clients[i], err = r.dial()
		if err != nil {
			r.problem("dialling: %v", err)
			return
		}
		r.closers = append(r.closers, clients[i].Close)
	}

	var due sync.WaitGroup
	for xid, j := range r.jobs {
		group := &due
		if r.bound(j) == 0 {
			group = &r.background
		}
		group.Go(func() { r.after(j.at, func() { r.call(clients[j.client], uint32(xid), j) }) })
	}
	for _, at := range r.cuts {
		due.Go(func() { r.after(at, r.cut) })
	}
	for _, g := range r.rogues {
		r.background.Go(func() { r.after(g.at, func() { r.misbehave(g) }) })
	}
	due.Wait()
	if n := r.origin.connections(); r.calm() && n > r.clients*r.connections {
		r.problem("nothing went wrong, yet the origin has seen %d connections", n)
	}
}

func (r *livenessRun) after(d time.Duration, f func()) {
	select {
	case <-time.After(d):
		f()
	case <-r.ctx.Done():
	}
}

// build starts the origin and any gateway, and sets dial and cut.
func (r *livenessRun) build() error {
	const host = "192.0.2.2"
	var near, far verbs.Provider
	if r.onRoCE {
		network := simnet.New(simnet.Config{Seed: r.seed, Faults: simnet.Faults{Delay: 50 * time.Microsecond}})
		near, far = network.Provider("192.0.2.1", nil), network.Provider(host, nil)
	} else {
		near = memlink.New()
		far = near
	}
	r.clientSide, r.serverSide = faulty.New(near, faulty.Config{NoDetach: r.noDetach, Lend: !r.noDetach}), faulty.New(far, faulty.Config{NoDetach: r.noDetach, Lend: !r.noDetach})
	cfg := xprt.Config{InlineSize: 1024, Connections: r.connections, Reconnects: r.reconnects}
	server := &xprt.Server{Handler: r.origin, Credits: r.credits, InlineSize: 1024, MaxMessage: maxMessage}
	r.cut = func() {
		for _, conn := range server.Conns() {
			conn.Close()
		}
	}
	r.dial = func() (caller, error) {
		cfg := cfg
		cfg.Backchannel = &testprog.Handler{}
		return xprt.Dial(r.ctx, r.clientSide, host, &cfg)
	}

	switch r.route {
	case intoRDMA:
		gateway := &stream.ToRDMA{Provider: r.clientSide, Addr: host, Config: &cfg, MaxReply: maxMessage / 2}
		// An honest client's burst fits its share of the budget, and five rogues fill the whole.
		front := &stream.Server{Handler: gateway, MaxMessage: maxMessage, MemoryBudget: 160 * maxMessage, IOTimeout: 5 * time.Second}
		r.tcpFront = newPipeListener()
		r.background.Go(func() { _ = front.Serve(r.tcpFront) }) // It fails only by being closed.
		r.closers = append(r.closers, gateway.Close, front.Close)
		r.dial = func() (caller, error) { return newRepeater(r.tcpFront.dial(), &r.background), nil }
	case onTCP:
		cfg.Credits, cfg.Backchannel, r.cut = r.credits, &testprog.Handler{}, r.origin.cutTCP
		r.dial = func() (caller, error) { return xprt.DialTCP(r.ctx, r.origin.dialTCP, "origin:2049", &cfg) }
		return nil
	case outOfRDMA:
		gateway := &stream.ToTCP{Addr: "origin:2049", Dial: r.origin.dialTCP, MaxMessage: maxMessage}
		server.Handler, r.cut = gateway, r.origin.cutTCP
		r.closers = append(r.closers, gateway.Close)
	}
	l, err := xprt.Listen(r.ctx, r.serverSide, host)
	if err != nil {
		return err
	}
	r.background.Go(func() { _ = server.Serve(l) }) // Likewise.
	r.closers = append([]func() error{server.Close}, r.closers...)
	return nil
}

func jobCall(xid uint32, size int) []byte {
	header := rpcmsg.Call{XID: xid, Method: rpcmsg.Method{Program: testprog.Program, Version: 1, Procedure: procSlow}}
	return append(header.Append(nil), jobData(xid, size)...)
}

func jobData(xid uint32, size int) []byte {
	shift := int(xid % 251)
	return testprog.Pattern(shift + rpcmsg.Padded(size))[shift:]
}

// call makes a job's call, and checks its time and its bytes.
func (r *livenessRun) call(c caller, xid uint32, j job) {
	ctx, began, bound := r.ctx, time.Now(), r.bound(j)
	if bound > 0 {
		// Not a deadline, which the client would take into account.
		var cancel context.CancelFunc
		ctx, cancel = context.WithCancel(ctx)
		defer time.AfterFunc(bound, cancel).Stop()
		defer cancel()
	}
	call := &xprt.Call{Msg: jobCall(xid, j.size), MaxReply: rpcmsg.MinReplyLen + rpcmsg.Padded(j.size)}
	if j.resends {
		call.ResendAfter = resendAfter
	}
	if j.deadline > 0 {
		call.Deadline = began.Add(j.deadline)
	}
	reply, err := c.RoundTrip(ctx, call)
	defer reply.Release()
	took := time.Since(began)
	switch {
	case bound > 0 && took >= bound:
		r.problem("call %d (%+v) is still waiting after %v", xid, j, bound)
	case err == nil:
		if !bytes.Equal(reply.Msg, append(rpcmsg.AppendAccepted(nil, xid, rpcmsg.Success), jobData(xid, j.size)...)) && r.ctx.Err() == nil {
			r.problem("call %d (%+v) has the wrong reply: %.40x", xid, j, reply.Msg)
		}
	case r.ctx.Err() == nil && (j.deadline == 0 || !errors.Is(err, context.DeadlineExceeded)):
		r.problem("call %d (%+v) failed: %v", xid, j, err)
	}
	if j.fate == healthy {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.slowest = max(r.slowest, took)
	}
}

func (r *livenessRun) close(stop context.CancelFunc) {
	stop()
	for i := len(r.closers) - 1; i >= 0; i-- {
		_ = r.closers[i]() // What they leave behind is audited below.
	}
	r.origin.cutTCP()
	r.background.Wait()
	time.Sleep(5 * time.Minute) // for the calls that a gateway lets linger, and for roce's last words
	synctest.Wait()
	if err := errors.Join(r.clientSide.Audit(), r.serverSide.Audit()); err != nil {
		r.problem("%w", err)
	}
}
