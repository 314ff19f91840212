package xprt_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// A pipeServer is a record-marked server on net.Pipe, for tests in a bubble. It
// runs serve for each message, one at a time on each connection.
type pipeServer struct {
	serve func(conn *pipeConn, msg []byte)
	down  atomic.Bool
	dials atomic.Int32
	ended chan struct{} // closed at the end of the test
}

type pipeConn struct {
	net.Conn
	number int // from 1
}

var errPipeDown = errors.New("the server is down")

func (s *pipeServer) dial(context.Context, string) (net.Conn, error) {
	number := int(s.dials.Add(1))
	if s.down.Load() {
		return nil, errPipeDown
	}
	near, far := net.Pipe()
	go func() {
		defer far.Close()
		records := record.NewReader(far, 1<<24)
		for msg, err := records.Next(); err == nil; msg, err = records.Next() {
			s.serve(&pipeConn{far, number}, msg.B)
		}
	}()
	return near, nil
}

func (c *pipeConn) send(msg []byte) {
	mark := record.Mark(len(msg))
	_, _ = c.Write(append(mark[:], msg...)) // the client may have left
}

func (c *pipeConn) answer(call []byte) {
	c.send(append(rpcmsg.AppendAccepted(nil, binary.BigEndian.Uint32(call), rpcmsg.Success), call[rpcmsg.MinCallLen:]...))
}

func (s *pipeServer) client(t *testing.T, cfg *xprt.Config) *xprt.TCPClient {
	t.Helper()
	s.ended = make(chan struct{})
	c, err := xprt.DialTCP(t.Context(), s.dial, "server:2049", cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { c.Close(); close(s.ended) })
	return c
}

const tcpQuick, tcpSticks = 1, 2 // procedures

func tcpSticky(call []byte) bool { return rpcmsg.MethodOf(call).Procedure == tcpSticks }

func tcpCallOf(xid, procedure uint32) *xprt.Call {
	header := rpcmsg.Call{XID: xid, Method: rpcmsg.Method{Program: 7, Version: 1, Procedure: procedure}}
	return &xprt.Call{Msg: header.Append(nil)}
}

// tcpTry makes a call that may take that long.
func tcpTry(c *xprt.TCPClient, procedure uint32, limit time.Duration) error {
	call := tcpCallOf(c.NextXID(), procedure)
	call.Deadline = time.Now().Add(limit)
	reply, err := c.RoundTrip(context.Background(), call)
	reply.Release()
	return err
}

// Callers share real connections, which are cut under them, and cancel at random.
func TestTCPCallsUnderFaults(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	// The server answers calls without arguments only once they hold all the credits.
	const connections, credits = 2, 4
	var holding atomic.Int32
	allHeld := make(chan struct{})
	server := &stream.Server{Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		if len(req.Msg) == rpcmsg.MinCallLen {
			if holding.Add(1) == connections*credits {
				close(allHeld)
			}
			select {
			case <-allHeld:
			case <-ctx.Done():
			}
		}
		resp.Msg = append(rpcmsg.AppendAccepted(resp.Msg, binary.BigEndian.Uint32(req.Msg), rpcmsg.Success), req.Msg[rpcmsg.MinCallLen:]...)
	})}
	var wg sync.WaitGroup
	defer wg.Wait()
	defer server.Close()
	wg.Go(func() { _ = server.Serve(l) })

	const callers, each = 16, 60
	uncut := make(chan net.Conn, 10*callers*each)
	dial := func(ctx context.Context, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
		if err == nil {
			uncut <- conn
		}
		return conn, err
	}
	c, err := xprt.DialTCP(t.Context(), dial, l.Addr().String(), &xprt.Config{Connections: connections, Credits: credits, Reconnects: xprt.ReconnectForever, MaxBackoff: time.Millisecond})
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()

	var calling sync.WaitGroup
	for seed := range uint64(callers) {
		calling.Go(func() {
			rng := rand.New(rand.NewPCG(seed, 1))
			for i := range each {
				data := bytes.Repeat([]byte{byte(seed), byte(i), 3}, 1<<rng.IntN(16))
				call := tcpCallOf(c.NextXID(), tcpQuick)
				call.Msg = binary.BigEndian.AppendUint32(call.Msg, uint32(len(data)))
				call.Payloads = []xprt.Payload{{Position: len(call.Msg), Data: data}}
				call.Sinks = [][]byte{make([]byte, len(data))}
				switch rng.IntN(20) {
				case 0:
					select {
					case conn := <-uncut:
						conn.Close()
					default:
					}
				case 1:
					call.Deadline = time.Now().Add(100 * time.Microsecond)
				}
				reply, err := c.RoundTrip(t.Context(), call)
				if err != nil {
					if call.Deadline.IsZero() || !errors.Is(err, context.DeadlineExceeded) {
						t.Error(err)
					}
					clear(data) // the race detector sees it if the client still reads them
					continue
				}
				if got, _, err := reply.Payload(0, rpcmsg.MinReplyLen); err != nil || !bytes.Equal(got, data) || &got[0] != &call.Sinks[0][0] {
					t.Errorf("%d bytes came back as %d others: %v", len(data), len(got), err)
				}
				reply.Release()
			}
		})
	}
	calling.Wait()

	// A call that timed out keeps its credit until its reply comes. These calls need
	// every credit, so they end only after the last such reply.
	for range connections * credits {
		calling.Go(func() {
			if err := tcpTry(c, tcpQuick, time.Minute); err != nil {
				t.Errorf("a credit did not come back: %v", err)
			}
		})
	}
	calling.Wait()
	if s := c.Stats(); s.Reconnects == 0 || s.InFlight != 0 || s.Calls == 0 || s.BytesReceived == 0 {
		t.Errorf("%+v", s)
	}
}

func TestTCPStuckCallsCostOnlyThemselves(t *testing.T) {
	for name, serial := range map[string]bool{"serial server": true, "concurrent server": false} {
		t.Run(name, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				var s pipeServer
				var running [100]int // by connection
				s.serve = func(conn *pipeConn, call []byte) {
					if !tcpSticky(call) {
						conn.answer(call)
						return
					}
					running[conn.number]++
					if serial || running[conn.number] == 8 {
						<-s.ended
					}
				}
				c := s.client(t, &xprt.Config{Credits: 8})
				for round := range 30 {
					if err := tcpTry(c, tcpSticks, 100*time.Millisecond); !errors.Is(err, context.DeadlineExceeded) {
						t.Fatal(err)
					}
					if round < 20 {
						continue // the pauses before replacing have grown to their limit
					}
					if err := tcpTry(c, tcpQuick, 2*time.Second); err != nil {
						t.Fatalf("round %d: %v", round, err)
					}
				}
				synctest.Wait() // The last call may have just replaced a connection, which is still closing.
				if n := c.Stats().Connections; n > 1 {
					t.Errorf("%d connections are left", n)
				}
			})
		})
	}
}

func TestTCPSlowCallOutlivesTheReplacementOfItsConnection(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		var s pipeServer
		s.serve = func(conn *pipeConn, call []byte) {
			if tcpSticky(call) {
				time.Sleep(20 * time.Second)
			}
			conn.answer(call)
		}
		c := s.client(t, nil)
		slow := make(chan error)
		go func() { slow <- tcpTry(c, tcpSticks, time.Minute) }()
		synctest.Wait()

		// The server is not reading, so this one is cancelled in the middle of its write.
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		if _, err := c.RoundTrip(ctx, tcpCallOf(c.NextXID(), tcpQuick)); !errors.Is(err, context.DeadlineExceeded) || !errors.Is(err, xprt.ErrMayHaveRun) {
			t.Error(err)
		}
		if err := tcpTry(c, tcpQuick, time.Second); err != nil {
			t.Error(err)
		}
		err := <-slow
		if synctest.Wait(); err != nil || c.Stats().Resends != 0 || c.Stats().Connections != 1 {
			t.Errorf("%v, with %+v", err, c.Stats())
		}
	})
}

func TestTCPResentCallGoesAgain(t *testing.T) {
	for name, tc := range map[string]struct {
		slow  bool // each repeat runs for 20 s; otherwise it is dropped during the first 10 s
		took  time.Duration
		sends uint64
	}{"dropped": {false, 14 * time.Second, 4}, "slow": {true, 20 * time.Second, 4}} {
		t.Run(name, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				began := time.Now()
				var s pipeServer
				s.serve = func(conn *pipeConn, call []byte) {
					switch {
					case conn.number == 1:
						conn.Close()
					case tc.slow:
						select {
						case <-time.After(20 * time.Second):
							conn.answer(call)
						case <-s.ended:
						}
					case time.Since(began) > 10*time.Second:
						conn.answer(call)
					}
				}
				c := s.client(t, nil)
				err := tcpTry(c, tcpSticks, time.Hour)
				synctest.Wait()
				if took := time.Since(began).Truncate(time.Second); err != nil || took != tc.took || c.Stats().Resends != tc.sends || c.Stats().Connections > 1 {
					t.Errorf("%v after %v, with %+v", err, took, c.Stats())
				}
			})
		})
	}
}

func TestTCPLastAllowedSendEnds(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		var s pipeServer
		s.serve = func(conn *pipeConn, _ []byte) {
			if conn.number == 1 {
				conn.Close()
			}
		}
		began := time.Now()
		err := tcpTry(s.client(t, &xprt.Config{Reconnects: 1}), tcpSticks, time.Hour)
		if took := time.Since(began).Truncate(time.Second); !errors.Is(err, xprt.ErrConnLost) || took != time.Minute {
			t.Errorf("%v after %v", err, took)
		}
	})
}

func TestTCPLostConnection(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		var s pipeServer
		s.serve = func(conn *pipeConn, call []byte) {
			if tcpSticky(call) {
				conn.Close()
			}
			conn.answer(call)
		}
		c := s.client(t, &xprt.Config{Reconnects: 3})
		once := tcpCallOf(1, tcpSticks)
		once.AtMostOnce = true
		if _, err := c.RoundTrip(t.Context(), once); !errors.Is(err, xprt.ErrConnLost) || !errors.Is(err, xprt.ErrMayHaveRun) || c.Stats().Resends != 0 {
			t.Errorf("at most once: %v", err)
		}

		s.down.Store(true)
		err := tcpTry(c, tcpQuick, time.Hour)
		if !errors.Is(err, xprt.ErrConnLost) || !errors.Is(err, errPipeDown) || errors.Is(err, xprt.ErrMayHaveRun) || s.dials.Load() != 4 {
			t.Errorf("after %d dials: %v", s.dials.Load(), err)
		}
		if op, ok := errors.AsType[*xprt.OpError](err); !ok || op.Op != "call" || op.Addr != "server:2049" {
			t.Errorf("%#v does not name the operation", err)
		}
		s.down.Store(false)
		if err := tcpTry(c, tcpQuick, time.Millisecond); err != nil {
			t.Errorf("the next call does not start afresh: %v", err)
		}
		if err := tcpTry(c, tcpSticks, time.Hour); !errors.Is(err, xprt.ErrConnLost) || c.Stats().Resends != 3 {
			t.Errorf("after %d resends: %v", c.Stats().Resends, err)
		}

		never := (&pipeServer{serve: s.serve}).client(t, &xprt.Config{Reconnects: xprt.ReconnectNever})
		for _, procedure := range []uint32{tcpSticks, tcpQuick} {
			if err := tcpTry(never, procedure, time.Hour); !errors.Is(err, xprt.ErrConnLost) {
				t.Errorf("with no reconnecting: %v", err)
			}
		}
	})
}

func TestTCPBadReplies(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		web := pipeServer{serve: func(conn *pipeConn, _ []byte) { _, _ = io.WriteString(conn, "HTTP/1.1 400 Bad Request\r\n\r\n") }}
		if err := tcpTry(web.client(t, nil), tcpQuick, time.Millisecond); !errors.Is(err, xprt.ErrBadReply) {
			t.Errorf("from a web server: %v", err)
		}

		var s pipeServer
		s.serve = func(conn *pipeConn, call []byte) {
			switch {
			case tcpSticky(call):
				conn.answer(append(call, make([]byte, 4096)...))
			case conn.number > 1:
				conn.send(rpcmsg.AppendAccepted(nil, binary.BigEndian.Uint32(call)+100, rpcmsg.Success))
				conn.answer(call)
			}
		}
		c := s.client(t, &xprt.Config{MaxMessage: 1024})
		other := make(chan error)
		go func() { other <- tcpTry(c, tcpQuick, time.Second) }()
		synctest.Wait()
		if err := tcpTry(c, tcpSticks, time.Second); !errors.Is(err, xprt.ErrTooLarge) || !strings.Contains(err.Error(), "MaxMessage") {
			t.Errorf("a long reply: %v", err)
		}
		if err := <-other; err != nil || c.Stats().Strays != 1 {
			t.Errorf("the call beside it: %v, with %+v", err, c.Stats())
		}
	})
}

func TestTCPLimitsAndClose(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		s := pipeServer{serve: func(*pipeConn, []byte) {}}
		c := s.client(t, &xprt.Config{Credits: 4})
		try := func(xid uint32, limit time.Duration) error {
			ctx, cancel := context.WithTimeout(t.Context(), limit)
			defer cancel()
			_, err := c.RoundTrip(ctx, tcpCallOf(xid, tcpSticks))
			return err
		}
		if _, err := c.RoundTrip(t.Context(), &xprt.Call{}); !errors.Is(err, xprt.ErrInvalidCall) {
			t.Errorf("an empty call: %v", err)
		}
		if first, second := try(9, time.Millisecond), try(9, time.Millisecond); !errors.Is(first, context.DeadlineExceeded) || !errors.Is(second, xprt.ErrXIDInUse) {
			t.Errorf("a cancelled call's XID: %v, then %v", first, second)
		}
		ended := make(chan error)
		for xid := range uint32(5) {
			go func() { ended <- try(xid, time.Hour) }()
		}
		synctest.Wait()
		if err := try(8, time.Millisecond); !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, xprt.ErrMayHaveRun) {
			t.Errorf("a call with no credit: %v", err)
		}
		c.Close()
		sent := 0 // The cancelled call has kept the fourth credit.
		for range 5 {
			err := <-ended
			if !errors.Is(err, net.ErrClosed) {
				t.Error(err)
			}
			if errors.Is(err, xprt.ErrMayHaveRun) {
				sent++
			}
		}
		if err := try(7, time.Hour); sent != 3 || !errors.Is(err, net.ErrClosed) {
			t.Errorf("%d calls were sent; and after Close: %v", sent, err)
		}
	})
}

func TestTCPBackchannel(t *testing.T) {
	succeed := xprt.HandlerFunc(func(_ context.Context, req *xprt.Request, resp *xprt.Response) {
		resp.Msg = rpcmsg.AppendAccepted(resp.Msg, binary.BigEndian.Uint32(req.Msg), rpcmsg.Success)
	})
	for stat, handler := range map[uint32]xprt.Handler{rpcmsg.Success: succeed, rpcmsg.ProgUnavail: nil} {
		bubble.Test(t, func(t *testing.T) {
			var call, answer []byte
			s := pipeServer{serve: func(conn *pipeConn, msg []byte) {
				if call == nil {
					call = msg
					conn.send(msg) // as a callback, with the XID of the call in flight
					return
				}
				answer = msg
				conn.answer(call)
				conn.Close()
			}}
			c := s.client(t, &xprt.Config{Backchannel: handler})
			if _, err := c.RoundTrip(t.Context(), tcpCallOf(5, tcpQuick)); err != nil || !bytes.Equal(answer, rpcmsg.AppendAccepted(nil, 5, stat)) {
				t.Errorf("the callback's reply is %x: %v", answer, err)
			}
			synctest.Wait()
			if redialled := s.dials.Load() == 2; redialled != (handler != nil) {
				t.Errorf("an idle client made %d connections", s.dials.Load())
			}
		})
	}
}

func TestTCPCallsDoNotAllocate(t *testing.T) {
	answer := append(make([]byte, record.MarkLen), rpcmsg.AppendAccepted(nil, 1, rpcmsg.Success)...)
	answer = append(answer, make([]byte, 100<<10)...)
	mark := record.Mark(len(answer) - record.MarkLen)
	copy(answer, mark[:])
	call := tcpCallOf(1, tcpQuick)
	c, err := xprt.DialTCP(t.Context(), func(context.Context, string) (net.Conn, error) {
		near, far := net.Pipe()
		go func() {
			for in, err := make([]byte, record.MarkLen+len(call.Msg)), error(nil); err == nil; _, err = far.Write(answer) {
				_, _ = io.ReadFull(far, in) // the write fails too
			}
		}()
		return near, nil
	}, "server:2049", nil)
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	allocs := testing.AllocsPerRun(100, func() {
		reply, err := c.RoundTrip(context.Background(), call)
		if err != nil {
			t.Fatal(err)
		}
		reply.Release()
	})
	if allocs != 0 && !race.Enabled {
		t.Errorf("%v allocations", allocs)
	}
}

func TestTCPSpans(t *testing.T) {
	spans := tracetest.NewSpanRecorder()
	s := pipeServer{serve: (*pipeConn).answer}
	c := s.client(t, &xprt.Config{Telemetry: xprt.Telemetry{TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))}})
	if err := tcpTry(c, tcpQuick, time.Minute); err != nil {
		t.Fatal(err)
	}
	c.Close()
	for _, span := range spans.Ended() {
		for _, attr := range span.Attributes() {
			if span.Name() == "7.1/1" && attr.Key == "network.transport" && attr.Value.AsString() == "tcp" {
				return
			}
		}
	}
	t.Errorf("none of %d spans is the call's, on TCP", len(spans.Ended()))
}

// Linux's server knows a repeat only if it comes from the port of the first sending.
func TestTCPResendsFromTheSamePort(t *testing.T) {
	for _, connections := range []int{1, 3} {
		e := newEnv(t, tcpNetwork)
		type arrival struct {
			xid  uint32
			from netip.AddrPort
		}
		var conns sync.Map
		arrivals, answer := make(chan arrival, 100), make(chan struct{})
		l, err := net.Listen("tcp", "127.0.0.1:0")
		e.must(err)
		server := &stream.Server{
			Accept: func(conn net.Conn) error { conns.Store(conn.RemoteAddr().String(), conn); return nil },
			Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
				arrivals <- arrival{xidOf(req.Msg), req.RemoteAddr}
				select {
				case <-answer:
				case <-ctx.Done():
				}
				resp.Msg = replyMsg(xidOf(req.Msg))
			}),
		}
		e.runServer(server, func() error { return server.Serve(l) })
		c := e.dial(l.Addr().String(), &xprt.Config{Connections: connections})
		ended := e.start(e.ctx, c, null(c))
		first := await(e, arrivals)
		for range 3 {
			conn, _ := conns.Load(first.from.String())
			conn.(net.Conn).Close()
			if again := await(e, arrivals); again != first {
				t.Fatalf("with %d connections, %+v came again as %+v", connections, first, again)
			}
		}
		close(answer)
		e.must(await(e, ended).err)
		c.Close()
		server.Close()
	}
}

// The server has the first sending, whatever becomes of the repeat.
func TestTCPRepeatThatFailsLeavesItsCallInDoubt(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		s := pipeServer{serve: func(conn *pipeConn, call []byte) {
			time.Sleep(90 * time.Second)
			conn.answer(call)
		}}
		c, began := s.client(t, nil), time.Now()
		unsigned, settled := errors.New("the ticket has expired"), make(chan error, 1)
		call := tcpCallOf(1, tcpSticks)
		call.ResendAfter, call.Settled = time.Minute, func(err error) { settled <- err }
		call.BeforeSend = func(*xprt.Call) error {
			if time.Since(began) > 0 {
				return unsigned
			}
			return nil
		}
		if _, err := c.RoundTrip(t.Context(), call); !errors.Is(err, unsigned) || !errors.Is(err, xprt.ErrMayHaveRun) {
			t.Errorf("the call ended with %v", err)
		}
		if err := <-settled; err != nil || time.Since(began) != 90*time.Second {
			t.Errorf("it was settled after %v, with %v", time.Since(began), err)
		}
	})
}

// A server that answers calls which it has not read must not make them pile up.
func TestTCPUnreadCallsDoNotPileUp(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		const calls, size = 200, 4000
		near, far := net.Pipe()
		c, err := xprt.DialTCP(t.Context(), func(context.Context, string) (net.Conn, error) { return near, nil }, "server:2049", nil)
		if err != nil {
			t.Fatal(err)
		}
		defer c.Close()
		for xid := range uint32(calls) {
			call, ended := tcpCallOf(xid, tcpQuick), make(chan error)
			call.Msg = append(call.Msg, make([]byte, size)...)
			if err := c.Start(t.Context(), call, func(_ *xprt.Reply, err error) { ended <- err }); err != nil {
				t.Fatal(err)
			}
			go (&pipeConn{Conn: far}).answer(call.Msg[:rpcmsg.MinCallLen])
			if err := <-ended; err != nil {
				t.Fatal(err)
			}
		}
		_ = far.SetReadDeadline(time.Now().Add(time.Second))
		if n, _ := io.Copy(io.Discard, far); n > calls*size/3 {
			t.Errorf("%d bytes were waiting to be written", n)
		}
	})
}
