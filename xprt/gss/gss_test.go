package gss_test

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"golang.org/x/sync/errgroup"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/internal/testkit/faulty"
	"github.com/xprtrdma/xprtrdma/internal/testkit/krb5test"
	"github.com/xprtrdma/xprtrdma/internal/testkit/slowlog"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/drc"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
	"github.com/xprtrdma/xprtrdma/xprt/gss/krb5"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

func TestEveryServiceEnctypeAndSize(t *testing.T) {
	for enctype := int32(17); enctype <= 20; enctype++ {
		s := newSite(t, enctype)
		for name, over := range map[string]xprt.RoundTripper{"rdma": dialRDMA(t, memlink.New(), s, xprt.Telemetry{}), "tcp": new(tap).dial(t, s)} {
			for _, service := range services {
				c := s.client(t, over, "alice", service)
				for _, procedure := range []uint32{testprog.Null, testprog.Echo, testprog.Sink, testprog.Source, testprog.Long} {
					for _, size := range []int{0, 1, 12, 8000, 8080, 8120, 8160, 70001} { // some at the edge of inline
						if err := try(t.Context(), c, procedure, size); err != nil {
							t.Errorf("enctype %d, %s, %v, procedure %d, %d bytes: %v", enctype, name, service, procedure, size, err)
						}
					}
				}
			}
		}
	}
}

// RFC 8166, section 8.2.2.3.
func TestOnlyPlainKerberosPlacesPayloads(t *testing.T) {
	eachService(t, func(t *testing.T, service gss.Service) {
		s := newSite(t, 18)
		var chunks atomic.Int32
		over := dialRDMA(t, memlink.New(), xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
			chunks.Add(int32(len(req.Payloads) + len(req.WriteChunks)))
			s.ServeRPC(ctx, req, resp)
		}), xprt.Telemetry{})
		must(0, try(t.Context(), s.client(t, over, "alice", service), testprog.Echo, 1<<20))
		if got, want := chunks.Load(), map[gss.Service]int32{gss.None: 2}[service]; got != want {
			t.Errorf("the call had %d Read and Write chunks, want %d", got, want)
		}
	})
}

func TestOnlyPrivacyHidesTheData(t *testing.T) {
	eachService(t, func(t *testing.T, service gss.Service) {
		s, p := newSite(t, 18), new(tap)
		must(0, try(t.Context(), s.client(t, p.dial(t, s), "alice", service), testprog.Echo, 100_000))
		if seen := p.has(testprog.Pattern(12)); seen != (service != gss.Privacy) {
			t.Errorf("the data is on the wire: %v", seen)
		}
	})
}

func TestHandlerLearnsTheCaller(t *testing.T) {
	s := newSite(t, 18)
	var got gss.Caller
	var ok bool
	s.server.Load().Handler = xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		got, ok = gss.CallerOf(ctx)
		new(testprog.Handler).ServeRPC(ctx, req, resp)
	})
	w := &wire{handler: s}
	echo(t, s.client(t, w, "alice", gss.Integrity))
	if want := (gss.Caller{Principal: "alice@EXAMPLE.TEST", Local: "alice", Service: gss.Integrity}); got != want || !ok {
		t.Errorf("the caller is %+v, want %+v", got, want)
	}
	if must(0, try(t.Context(), w, testprog.Null, 0)); ok {
		t.Errorf("a plain ping comes from %+v", got)
	}
}

func TestWeakCallsAreDenied(t *testing.T) {
	s := newSite(t, 18)
	s.server.Load().Least = gss.Integrity
	w := &wire{handler: s}
	for _, c := range []xprt.RoundTripper{w, s.client(t, w, "alice", gss.None)} {
		reply := must(c.RoundTrip(t.Context(), testprog.NewCall(testprog.Echo, 4).Prepare(1)))
		if h := headerOf(reply.Msg); !h.Denied || h.AuthStat != 5 || s.ran.Load() != 0 {
			t.Errorf("got %+v, want AUTH_TOOWEAK", h)
		}
	}
	s.restart().Plain = new(testprog.Handler)
	echo(t, w)
}

func TestRefusalsOfTheProgramAreSignedReplies(t *testing.T) {
	eachService(t, func(t *testing.T, service gss.Service) {
		s := newSite(t, 20)
		c := s.client(t, &wire{handler: s}, "alice", service)
		call := testprog.NewCall(testprog.Echo, 4).Prepare(1)
		be.PutUint32(call.Msg[16:], 7)
		if h := headerOf(must(c.RoundTrip(t.Context(), call)).Msg); h.Stat != rpcmsg.ProgMismatch || h.High != testprog.Version {
			t.Errorf("got %+v, want PROG_MISMATCH with its range", h)
		}
	})
}

func TestServerWithoutKerberos(t *testing.T) {
	s := newSite(t, 18)
	for want, reply := range map[string]rpcmsg.Reply{
		"needs a keytab":     {Denied: true, Stat: rpcmsg.AuthError, AuthStat: rpcmsg.AuthBadCred},
		"ignores RPCSEC_GSS": {},
		"":                   {Stat: rpcmsg.ProgUnavail},
	} {
		w := &wire{handler: s, control: func([]byte) []byte { return reply.Append(nil) }}
		err := try(t.Context(), s.client(t, w, "alice", gss.Privacy), testprog.Echo, 4)
		switch {
		case s.ran.Load() > 0:
			t.Error("the call was made without a context")
		case want == "" && !errors.Is(err, testprog.ErrRefused):
			t.Errorf("got %v, want the server's own refusal", err)
		case want != "" && (!errors.Is(err, gss.ErrAuth) || !strings.Contains(err.Error(), want)):
			t.Errorf("got %v, want ErrAuth with %q", err, want)
		}
	}
}

// sendings returns n signed calls in one context, none of which the server has seen.
func sendings(t testing.TB, s *site, service gss.Service, n int) (w *wire, calls [][]byte) {
	w = &wire{handler: s}
	w.carry = func(send func() []byte) []byte {
		for range n {
			calls = append(calls, send())
		}
		return (&rpcmsg.Reply{Denied: true, Stat: rpcmsg.AuthError}).Append(nil)
	}
	_ = try(context.Background(), s.client(t, w, "alice", service), testprog.Echo, 8)
	return w, calls
}

func TestEveryFlippedBitOfACallIsRefused(t *testing.T) {
	eachService(t, func(t *testing.T, service gss.Service) {
		s := newSite(t, 18)
		w, calls := sendings(t, s, service, 2000)
		protected := len(calls[0])
		if service == gss.None {
			protected -= 12 // the argument
		}
		for bit := range 8 * protected {
			msg := calls[bit]
			msg[bit/8] ^= 1 << (bit % 8)
			if h := headerOf(w.deliver(msg)); s.ran.Swap(0) > 0 {
				t.Errorf("the call ran with bit %d flipped, and got %+v", bit, h)
			}
		}
		if w.deliver(calls[len(calls)-1]); s.ran.Load() != 1 {
			t.Error("a call that is whole does not run after those")
		}
	})
}

func TestEveryFlippedBitOfAReplyIsRefused(t *testing.T) {
	for _, service := range services[1:] {
		s := newSite(t, 18)
		w, bit, size := &wire{handler: s}, 32, 5 // The transport matches the XID.
		w.carry = func(send func() []byte) []byte {
			reply := w.deliver(send())
			reply[bit/8] ^= 1 << (bit % 8)
			size = len(reply)
			return reply
		}
		c := s.client(t, w, "alice", service)
		for ; bit < 8*size; bit++ {
			call, settled := testprog.NewCall(testprog.Echo, 8), 0
			call.Settled = func(error) { settled++ }
			reply, err := c.RoundTrip(t.Context(), call.Prepare(1))
			switch {
			case err == nil && call.Check(reply) == nil:
				t.Errorf("%v: a reply passes with bit %d flipped", service, bit)
			case err != nil && (!errors.Is(err, xprt.ErrBadReply) || !errors.Is(err, xprt.ErrMayHaveRun) || settled != 1):
				t.Errorf("%v: bit %d gives %v, and settles the call %d times", service, bit, err, settled)
			}
		}
	}
}

func TestReplayAndWindow(t *testing.T) {
	s := newSite(t, 18)
	w, calls := sendings(t, s, gss.Integrity, gss.Window+2)
	for _, step := range []struct {
		call int
		runs bool
	}{{2, true}, {2, false}, {gss.Window, true}, {0, false}, {1, true}, {1, false}, {gss.Window + 1, true}, {3, true}} {
		h := headerOf(w.deliver(calls[step.call]))
		if ran := s.ran.Swap(0) == 1; ran != step.runs || h.Denied == step.runs {
			t.Errorf("sending %d ran: %v, and got %+v", step.call, ran, h)
		}
	}

	// Another call's body does not pass under a good header.
	const body = handleAt + 16 + 36
	if h := headerOf(w.deliver(slices.Concat(calls[5][:body], calls[6][body:]))); h.Stat != rpcmsg.GarbageArgs || s.ran.Load() > 0 {
		t.Errorf("a call with another's body got %+v", h)
	}
}

func TestWindowAgreesWithASet(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	admit, seen, highest := gss.NewWindow(), map[int]bool{}, 0
	for range 50_000 {
		reach := []int{3, 70, gss.Window + 2, gss.Window + 2, 3 * gss.Window}[random.IntN(5)]
		seq := max(highest-reach+random.IntN(reach+reach/2), 0)
		if want := !seen[seq] && seq > highest-gss.Window; admit(uint32(seq)) != want {
			t.Fatalf("%d after %d: want %v", seq, highest, want)
		}
		seen[seq], highest = true, max(highest, seq)
	}
}

func TestReplyToAnEarlierSending(t *testing.T) {
	eachService(t, func(t *testing.T, service gss.Service) {
		s := newSite(t, 19)
		w := &wire{handler: s}
		var stale []byte
		w.carry = func(send func() []byte) []byte {
			stale = w.deliver(send())
			if h := headerOf(w.deliver(send())); h.Denied {
				t.Errorf("a resend got %+v", h)
			}
			return slices.Clone(stale)
		}
		c, call, hooked := s.client(t, w, "alice", service), testprog.NewCall(testprog.Echo, 9), 0
		call.BeforeSend = func(*xprt.Call) error {
			hooked++
			return nil
		}
		if err := call.Check(must(c.RoundTrip(t.Context(), call.Prepare(1)))); err != nil || hooked != 2 {
			t.Errorf("got %v, and the call's hook ran %d times", err, hooked)
		}
		w.carry = func(func() []byte) []byte { return stale }
		if _, err := c.RoundTrip(t.Context(), call.Prepare(1)); !errors.Is(err, xprt.ErrBadReply) {
			t.Errorf("another call's reply gives %v", err)
		}
	})
}

// Connections are cut and the server restarts, under load and with every byte compared.
func TestThroughCutsAndRestarts(t *testing.T) {
	eachService(t, func(t *testing.T, service gss.Service) {
		s, p := newSite(t, 17), new(tap)
		var cut atomic.Bool
		link := faulty.New(memlink.New(), faulty.Config{Hook: func(step faulty.Step, _ verbs.Opcode) faulty.Fault {
			if step == faulty.PostSend && cut.Swap(false) {
				return faulty.Reset
			}
			return faulty.None
		}})
		for _, over := range []xprt.RoundTripper{dialRDMA(t, link, s, xprt.Telemetry{}), p.dial(t, s)} {
			c := s.client(t, over, "alice", service)
			var callers sync.WaitGroup
			var done atomic.Int32
			for i := range 20 {
				callers.Go(func() {
					for range 20 {
						if err := try(t.Context(), c, testprog.Echo, 1+i*1500); err != nil {
							t.Error(err)
						}
						switch done.Add(1) {
						case 200:
							s.restart()
						case 100, 300:
							cut.Store(true)
							p.cut()
						}
					}
				})
			}
			callers.Wait()
		}
	})
}

func TestMayHaveRunSurvivesALostContext(t *testing.T) {
	for _, resent := range []bool{false, true} {
		s := newSite(t, 18)
		w := &wire{handler: s}
		w.carry = func(send func() []byte) []byte {
			if resent {
				w.deliver(send())
			}
			s.restart()
			return w.deliver(send())
		}
		call, settled := testprog.NewCall(testprog.Echo, 4), false
		call.Settled = func(error) { settled = true }
		_, err := s.client(t, w, "alice", gss.None).RoundTrip(t.Context(), call.Prepare(1))
		if !errors.Is(err, gss.ErrAuth) || errors.Is(err, xprt.ErrMayHaveRun) != resent || settled != resent {
			t.Errorf("resent: %v, settled: %v, and the error is %v", resent, settled, err)
		}
	}
}

func TestRenewalAndExpiry(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		s := newSite(t, 18)
		w := &wire{handler: s}
		w.carry = func(send func() []byte) []byte {
			reply := w.deliver(send())
			if headerOf(reply).Denied {
				t.Error("a call found its context ended")
			}
			return reply
		}
		c := s.client(t, w, "alice", gss.Privacy)
		for range 5 * 60 {
			s.Login(t, "alice", time.Hour)
			start := time.Now()
			if echo(t, c); time.Since(start) > 0 {
				t.Error("a call waited")
			}
			time.Sleep(time.Minute)
		}
		if made, kept := w.contextsMade(), s.server.Load().Contexts(); made < 6 || made > 8 || kept != 1 {
			t.Errorf("five hours took %d contexts, and the server still has %d", made, kept)
		}

		time.Sleep(time.Hour)
		err := try(t.Context(), c, testprog.Null, 0)
		if !errors.Is(err, gss.ErrAuth) || errors.Is(err, xprt.ErrMayHaveRun) || !strings.Contains(err.Error(), "expired") {
			t.Errorf("with an expired ticket: %v", err)
		}
		s.Login(t, "alice", time.Hour)
		echo(t, c)
	})
}

func TestServerRefusesAnEndedContext(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		s := newSite(t, 18)
		w, calls := sendings(t, s, gss.None, 1)
		time.Sleep(time.Hour + 5*time.Minute) // with the allowance for clock skew
		if h := headerOf(w.deliver(calls[0])); h.AuthStat != 14 || s.server.Load().Contexts() > 0 {
			t.Errorf("got %+v, want RPCSEC_GSS_CTXPROBLEM", h)
		}
	})
}

func TestNumbersRunOut(t *testing.T) {
	s := newSite(t, 18)
	w := &wire{handler: s}
	c := s.client(t, w, "alice", gss.None)
	echo(t, c)
	c.SkipTo(1<<31 - 1)
	w.carry = func(send func() []byte) []byte {
		msg := send()
		if seq := be.Uint32(msg[seqAt:]); seq != 1 {
			t.Errorf("the call has the number %d, want a new context's first", seq)
		}
		return w.deliver(msg)
	}
	echo(t, c)
}

// No call is ever a window ahead of one that is unanswered, even if each is sent twice,
// and one that is never answered holds the others up only for a moment.
func TestClientKeepsWithinTheWindow(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		s := newSite(t, 18)
		w := &wire{handler: s}
		var mu sync.Mutex
		var stuck atomic.Bool
		unanswered, release := map[string][]uint32{}, make(chan struct{})
		w.carry = func(send func() []byte) []byte {
			msg := send()
			handle, seq := string(msg[handleAt:][:16]), be.Uint32(msg[seqAt:])
			if !stuck.Swap(true) {
				mu.Lock()
				unanswered[handle] = append(unanswered[handle], seq)
				mu.Unlock()
				<-release
				reply := w.deliver(msg)
				if headerOf(reply).Denied {
					t.Error("the slow call has fallen out of the window")
				}
				return reply
			}
			time.Sleep(time.Millisecond)
			msg = send()
			mu.Lock()
			if old := unanswered[handle]; len(old) > 0 && be.Uint32(msg[seqAt:]) >= old[0]+gss.Window {
				t.Errorf("%d is sent while %d is unanswered", be.Uint32(msg[seqAt:]), old[0])
			}
			mu.Unlock()
			return w.deliver(msg)
		}
		c := s.client(t, w, "alice", gss.None)
		go echo(t, c)
		synctest.Wait()
		start := time.Now()
		var callers sync.WaitGroup
		for range gss.Window {
			callers.Go(func() { echo(t, c) })
		}
		callers.Wait()
		if took := time.Since(start); took > time.Second || w.contextsMade() != 2 {
			t.Errorf("the other calls took %v and %d contexts", took, w.contextsMade())
		}
		close(release)
		synctest.Wait()
		if kept := s.server.Load().Contexts(); kept != 1 {
			t.Errorf("the server still has %d contexts", kept)
		}
	})
}

// silent is a transport whose server never answers.
type silent struct{ wire }

func (*silent) RoundTrip(ctx context.Context, _ *xprt.Call) (*xprt.Reply, error) {
	<-ctx.Done()
	return nil, fmt.Errorf("%w (%w)", ctx.Err(), xprt.ErrMayHaveRun)
}

func TestWaitingForAContext(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		c := newSite(t, 18).client(t, new(silent), "alice", gss.None)
		call := testprog.NewCall(testprog.Null, 0).Prepare(1)
		call.Deadline = time.Now().Add(10 * time.Minute)
		_, err := c.RoundTrip(t.Context(), call)
		if !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, xprt.ErrMayHaveRun) || !time.Now().Equal(call.Deadline) {
			t.Errorf("got %v, %v before the deadline", err, time.Until(call.Deadline))
		}
		time.AfterFunc(time.Second, func() { c.Close() })
		if err := try(t.Context(), c, testprog.Null, 0); !errors.Is(err, net.ErrClosed) {
			t.Errorf("after Close: %v", err)
		}
	})
}

func TestFailuresDoNotFloodTheKDC(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		s := newSite(t, 18)
		s.restart().Acceptor = must(krb5.NewAcceptor(krb5test.New(t, "test/server", 18).Keytab))
		w := &wire{handler: s}
		c, end := s.client(t, w, "alice", gss.None), time.Now().Add(10*time.Second)
		var callers sync.WaitGroup
		for range 50 {
			callers.Go(func() {
				for time.Now().Before(end) {
					if err := try(t.Context(), c, testprog.Null, 0); !errors.Is(err, gss.ErrAuth) {
						t.Error(err)
					}
				}
			})
		}
		if callers.Wait(); w.contextsMade() > 50 {
			t.Errorf("%d tokens in ten seconds", w.contextsMade())
		}
	})
}

func TestOnePrincipalCannotFillTheTable(t *testing.T) {
	s := newSite(t, 18)
	s.server.Load().MaxContexts = 4
	w := &wire{handler: s}
	bob := s.client(t, w, "bob", gss.None)
	echo(t, bob)
	first := s.client(t, w, "alice", gss.None)
	echo(t, first)
	for range 10 {
		echo(t, s.client(t, w, "alice", gss.None))
	}
	before := w.contextsMade()
	if echo(t, bob); w.contextsMade() != before || s.server.Load().Contexts() != 4 {
		t.Errorf("bob has lost his context, or there are %d", s.server.Load().Contexts())
	}
	if echo(t, first); w.contextsMade() != before+1 {
		t.Error("alice's idlest context was kept")
	}
}

func TestReplyCacheKeepsCallersApart(t *testing.T) {
	s := newSite(t, 18)
	server := s.server.Load()
	server.Handler = drc.New(server.Handler, nil)
	server.Plain = server.Handler
	w := &wire{handler: s}
	for i, step := range []struct {
		client xprt.RoundTripper
		runs   int32
	}{
		{s.client(t, w, "alice", gss.Privacy), 1},
		{s.client(t, w, "alice", gss.Privacy), 0},
		{s.client(t, w, "alice", gss.None), 1},
		{s.client(t, w, "bob", gss.Privacy), 1},
		{w, 1},
	} {
		call := testprog.NewCall(testprog.Echo, 8)
		if err := call.Check(must(step.client.RoundTrip(t.Context(), call.Prepare(77)))); err != nil || s.ran.Swap(0) != step.runs {
			t.Errorf("call %d: %v, or it did not run %d times", i, err, step.runs)
		}
	}
}

func TestNoSecretInLogsOrSpans(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		s, log, spans := newSite(t, 18), new(tap), tracetest.NewInMemoryExporter()
		logger := slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelDebug}))
		s.server.Load().Logger = logger
		telemetry := xprt.Telemetry{Logger: logger, TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSyncer(spans))}
		var tamper atomic.Bool
		over := dialRDMA(t, memlink.New(), xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
			s.Secrets = append(s.Secrets, slices.Clone(req.Msg[len(req.Msg)-20:])) // of a token
			if tamper.Load() {
				req.Msg[len(req.Msg)-8]++
			}
			s.ServeRPC(ctx, req, resp)
		}), telemetry)
		c := s.client(t, over, "alice", gss.Privacy)
		echo(t, c)
		tamper.Store(true)
		fmt.Fprintln(log, try(t.Context(), c, testprog.Echo, 8), try(t.Context(), s.client(t, over, "bob", gss.None), testprog.Null, 0))
		must(0, os.WriteFile(s.Keytab, must(os.ReadFile(s.Keytab))[:80], 0o600))
		fmt.Fprintln(log, try(t.Context(), s.client(t, over, "carol", gss.None), testprog.Null, 0))
		time.Sleep(time.Minute)
		for _, span := range spans.GetSpans() {
			fmt.Fprintln(log, span.Name, span.Attributes, span.Events, span.Status)
		}
		for _, want := range []string{"the arguments from alice", "context refused", "is damaged", "rpc.method"} {
			if !log.has([]byte(want)) {
				t.Errorf("nothing says %q", want)
			}
		}
		for _, secret := range s.Secrets {
			secret = secret[:9]
			for _, form := range []string{string(secret), hex.EncodeToString(secret), base64.StdEncoding.EncodeToString(secret), strings.Trim(fmt.Sprintf("%d", secret), "[]"), strings.Trim(fmt.Sprintf("%q", secret), `"`)} {
				if log.has([]byte(form)) {
					t.Errorf("the secret %q is shown", form)
				}
			}
		}
	})
}

// A slowAcceptor is one whose keytab lies on a disk that is stuck.
type slowAcceptor struct {
	gss.Acceptor
	stuck chan struct{}
}

func (a slowAcceptor) Accept(token []byte) (gss.Answer, gss.Context, gss.Caller, error) {
	<-a.stuck
	return a.Acceptor.Accept(token)
}

func TestStuckKeytabHoldsUpNoOtherCall(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		s, stuck := newSite(t, 18), make(chan struct{})
		server := &gss.Server{Acceptor: slowAcceptor{s.server.Load().Acceptor, stuck}, Handler: new(testprog.Handler)}
		over := dialRDMA(t, memlink.New(), server, xprt.Telemetry{})
		must(0, try(t.Context(), over, testprog.Null, 0))
		go echo(t, s.client(t, over, "alice", gss.None))
		synctest.Wait()
		must(0, try(t.Context(), over, testprog.Null, 0))
		close(stuck)
		synctest.Wait()
	})
}

func TestTypedCalls(t *testing.T) {
	s := newSite(t, 18)
	c := oncrpc.NewClient(s.client(t, &wire{handler: s}, "alice", gss.Privacy), testprog.Program, testprog.Version, &oncrpc.Config{Cred: &oncrpc.AuthSys{UID: 7}})
	var got []byte
	if err := c.Call(t.Context(), testprog.Echo, []byte("hello"), &got); err != nil || !bytes.Equal(got, []byte("hello")) {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestAllocations(t *testing.T) {
	if race.Enabled {
		t.Skip("pools drop values under the race detector")
	}
	eachService(t, func(t *testing.T, service gss.Service) {
		s := newSite(t, 18)
		c, call := s.client(t, dialRDMA(t, memlink.New(), s, xprt.Telemetry{}), "alice", service), testprog.NewCall(testprog.Null, 0)
		ping := func() { must(c.RoundTrip(context.Background(), call.Prepare(c.NextXID()))).Release() }
		for range 500 { // The transport's queues grow at first.
			ping()
		}
		if got := testing.AllocsPerRun(500, ping); got > 1 {
			t.Errorf("a call allocates %v times, want only the handler's context", got)
		}
	})
}

func FuzzCall(f *testing.F) {
	s := newSite(f, 17)
	var w *wire
	var signed [][]byte
	for _, service := range services {
		w, signed = sendings(f, s, service, 1)
		f.Add(signed[0])
		f.Add(append(signed[0][:handleAt-16:handleAt-16], 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0))
	}
	f.Fuzz(func(t *testing.T, msg []byte) {
		if len(msg) < 8 {
			return
		}
		if h := headerOf(w.deliver(msg)); h.XID != be.Uint32(msg) {
			t.Errorf("the reply is %+v", h)
		}
	})
}

// The keys differ in each process, so the input is what changes a genuine message.
func FuzzChangedMessage(f *testing.F) {
	s := newSite(f, 17)
	cache := s.Login(f, "alice", time.Hour)
	for where := range uint8(6) {
		f.Add(where, uint8(40), []byte{0, 0, 0, 1}, uint8(0))
	}
	f.Fuzz(func(t *testing.T, where, at uint8, mask []byte, cut uint8) {
		change := func(stage uint8, msg []byte) []byte {
			if where%3 != stage {
				return msg
			}
			for i, b := range mask {
				msg[(int(at)+i)%len(msg)] ^= b
			}
			return msg[:max(len(msg)-int(cut), 8)]
		}
		w := &wire{handler: s, control: func(reply []byte) []byte { return change(0, reply) }}
		w.carry = func(send func() []byte) []byte { return change(2, w.deliver(change(1, send()))) }
		c := gss.NewClient(w, gss.Config{Initiator: &krb5.Initiator{Cache: cache}, Target: "test@server", Service: services[1+where/3%2]})
		defer c.Close()
		call := testprog.NewCall(testprog.Echo, 21)
		call.Verify = true
		reply, err := c.RoundTrip(t.Context(), call.Prepare(1))
		if err != nil {
			return
		}
		be.PutUint32(reply.Msg, 1) // The transport matches the XID.
		if err := call.Check(reply); err != nil && !errors.Is(err, testprog.ErrRefused) {
			t.Errorf("a changed message passes: %v", err)
		}
	})
}

type inlineSite struct{ xprt.Handler }

func (inlineSite) Inline(_, _, _ uint32) bool { return true }

// Each of two long calls waits in its handler for the other, which it could not on the reader.
func TestLongMessagesAreNotSealedOnTheReader(t *testing.T) {
	s, meeting := newSite(t, 18), make(chan struct{})
	c := s.client(t, dialRDMA(t, memlink.New(), inlineSite{xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		if rpcmsg.MethodOf(req.Msg).Procedure == testprog.Source {
			select {
			case meeting <- struct{}{}:
			case <-meeting:
			case <-time.After(time.Minute):
				t.Error("the other call was not served meanwhile")
			}
		}
		s.ServeRPC(ctx, req, resp)
	})}, xprt.Telemetry{}), "alice", gss.Privacy)
	echo(t, c)
	var calls errgroup.Group
	for range 2 {
		calls.Go(func() error { return try(t.Context(), c, testprog.Source, 100_000) })
	}
	must(0, calls.Wait())
}

func TestCloseWaitsForTheLog(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		var out slowlog.Writer
		s := &gss.Server{Logger: slog.New(slog.NewTextHandler(&out, nil))}
		unsigned := rpcmsg.Call{XID: 1, Method: rpcmsg.Method{Procedure: 1}}
		s.ServeRPC(t.Context(), &xprt.Request{Msg: unsigned.Append(nil)}, new(xprt.Response))
		s.Close()
		if n := out.Records.Load(); n != 1 {
			t.Errorf("%d records were written when Close returned, want the one of the refusal", n)
		}
	})
}
