package rsocket

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/netip"
	"os"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/net/nettest"

	"github.com/xprtrdma/xprtrdma/internal/loopback"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/verbs/roce"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eachProvider(t *testing.T, test func(*testing.T, verbs.Provider)) {
	for _, p := range []verbs.Provider{memlink.New(), iwarp.New(nil), roce.New(&roce.Config{Source: loopback.Addr()})} {
		if p.Name() != "roce" || runtime.GOOS == "linux" {
			t.Run(p.Name(), func(t *testing.T) { test(t, p) })
		}
	}
}

func freeAddr() string { return netip.AddrPortFrom(loopback.Addr(), 0).String() }

func pipe(p verbs.Provider) (client, server net.Conn, stop func(), err error) {
	l, err := Listen(context.Background(), p, freeAddr())
	if err != nil {
		return nil, nil, nil, err
	}
	defer l.Close()
	if client, err = Dial(context.Background(), p, l.Addr().String()); err != nil {
		return nil, nil, nil, err
	}
	if server, err = l.Accept(); err != nil {
		client.Close()
		return nil, nil, nil, err
	}
	return client, server, func() { client.Close(); server.Close() }, nil
}

func connect(t *testing.T, p verbs.Provider) (client, server *conn) {
	t.Helper()
	c, s, stop, err := pipe(p)
	must(t, err)
	t.Cleanup(stop)
	return c.(*conn), s.(*conn)
}

func randomBytes(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n)}).Read(b)
	return b
}

func TestNetConn(t *testing.T) {
	eachProvider(t, func(t *testing.T, p verbs.Provider) {
		nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) { return pipe(p) })
	})
}

func TestHTTP(t *testing.T) {
	eachProvider(t, func(t *testing.T, p verbs.Provider) {
		l, err := Listen(t.Context(), p, freeAddr())
		must(t, err)
		server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			_, _ = w.Write(body)
		})}
		var wg sync.WaitGroup
		served := make(chan error, 1)
		go func() { served <- server.Serve(l) }()
		client := &http.Client{Transport: &http.Transport{
			DialContext: func(ctx context.Context, _, addr string) (net.Conn, error) { return Dial(ctx, p, addr) },
		}}
		for _, size := range []int{0, 1, 70_000, 1<<20 + 1} {
			wg.Go(func() {
				want := randomBytes(size)
				for range 3 {
					resp, err := client.Post("http://"+l.Addr().String(), "", bytes.NewReader(want))
					if err != nil {
						t.Error(err)
						return
					}
					got, err := io.ReadAll(resp.Body)
					resp.Body.Close()
					if err != nil || !bytes.Equal(got, want) {
						t.Errorf("an echo of %d bytes gave %d, and error %v", size, len(got), err)
					}
				}
			})
		}
		wg.Wait()
		client.CloseIdleConnections()
		must(t, server.Close())
		if err := <-served; !errors.Is(err, http.ErrServerClosed) {
			t.Errorf("Serve: %v", err)
		}
	})
}

// Each side writes in pieces of every size, ends its stream, and reads the
// other's to its end.
func TestHalfCloseBothWays(t *testing.T) {
	eachProvider(t, func(t *testing.T, p verbs.Provider) {
		client, server := connect(t, p)
		want := randomBytes(3<<20 + 17)
		var wg sync.WaitGroup
		for i, c := range []*conn{client, server} {
			wg.Go(func() {
				r := rand.New(rand.NewPCG(uint64(i), 0))
				for rest := want; len(rest) > 0; {
					n, err := c.Write(rest[:min(len(rest), r.IntN(1<<r.IntN(18)+1))])
					if rest = rest[n:]; err != nil {
						t.Error(err)
						break
					}
				}
				if err := c.CloseWrite(); err != nil {
					t.Error(err)
				}
				if _, err := c.Write(want); !errors.Is(err, syscall.EPIPE) {
					t.Errorf("Write after CloseWrite: %v", err)
				}
			})
			wg.Go(func() {
				if got, err := io.ReadAll(c); err != nil || !bytes.Equal(got, want) {
					t.Errorf("read %d of %d bytes, with error %v", len(got), len(want), err)
				}
			})
		}
		wg.Wait()
	})
}

func TestCloseDelivers(t *testing.T) {
	eachProvider(t, func(t *testing.T, p verbs.Provider) {
		client, server := connect(t, p)
		must(t, client.CloseWrite())
		if _, err := server.Read(make([]byte, 1)); err != io.EOF {
			t.Fatalf("Read after the peer's CloseWrite: %v", err)
		}
		want := randomBytes(ringSize)
		_, err := server.Write(want)
		must(t, err)
		must(t, server.Close())
		if got, err := io.ReadAll(client); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("read %d of %d bytes, with error %v", len(got), len(want), err)
		}
		if err := server.Close(); !errors.Is(err, net.ErrClosed) {
			t.Errorf("a second Close: %v", err)
		}
	})
}

func TestCutIsNotEOF(t *testing.T) {
	eachProvider(t, func(t *testing.T, p verbs.Provider) {
		client, server := connect(t, p)
		client.qp.Disconnect(errors.New("cut"))
		if _, err := server.Read(make([]byte, 1)); err == nil || errors.Is(err, io.EOF) {
			t.Errorf("Read: %v", err)
		}
		if _, err := server.Write([]byte{1}); err == nil {
			t.Error("Write succeeded")
		}
	})
}

// The credit counters have 16 bits.
func TestCreditsWrap(t *testing.T) {
	client, server := connect(t, memlink.New())
	want := randomBytes(5 * 70_000)
	go func() {
		defer client.Close()
		for i := 0; i < len(want); i += 5 {
			if _, err := client.Write(want[i : i+5]); err != nil {
				return
			}
		}
	}()
	if got, err := io.ReadAll(server); err != nil || !bytes.Equal(got, want) {
		t.Fatalf("read %d of %d bytes, with error %v", len(got), len(want), err)
	}
}

func TestWriteStopsAtFullRing(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		client, server := connect(t, memlink.New())
		want := randomBytes(2 * ringSize)
		must(t, client.SetWriteDeadline(time.Now().Add(time.Hour)))
		n, err := client.Write(want)
		if n != ringSize || !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatalf("Write took %d bytes, with error %v", n, err)
		}
		must(t, client.Close())
		if got, err := io.ReadAll(server); err != nil || !bytes.Equal(got, want[:n]) {
			t.Fatalf("read %d of %d bytes, with error %v", len(got), n, err)
		}
	})
}

func TestNoAllocation(t *testing.T) {
	client, server := connect(t, memlink.New())
	buf := make([]byte, 1000)
	if n := testing.AllocsPerRun(1000, func() {
		_, err := client.Write(buf)
		must(t, err)
		_, err = io.ReadFull(server, buf)
		must(t, err)
	}); n > 0 {
		t.Errorf("%v allocations for a Write and a Read", n)
	}
}

// say sends messages with no data behind them.
func (c *conn) say(messages ...message) {
	for _, m := range messages {
		c.mu.Lock()
		if c.await(&c.writeDeadline, func() bool { return c.out.inFlight() < c.out.slots }) == nil {
			_ = c.post(m, nil, target{})
		}
		c.unlock()
	}
}

func TestBadMessages(t *testing.T) {
	flood := make([]message, 300)
	for i := range flood {
		flood[i] = opData | 1
	}
	for want, messages := range map[string][]message{
		"were on offer":   {opData | (ringSize + 1)},
		"overran":         flood,
		"unknown message": {3 << 29},
	} {
		client, server := connect(t, memlink.New())
		client.say(messages...)
		<-server.qp.Done()
		if _, err := io.ReadAll(server); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got error %v, want one with %q", err, want)
		}
	}
}

func TestStrangers(t *testing.T) {
	p := memlink.New()
	l, err := Listen(t.Context(), p, "host:1")
	must(t, err)
	qp, err := p.Resolve(t.Context(), "host:1", verbs.QPConfig{})
	must(t, err)
	defer qp.Close()
	if err := qp.Connect(t.Context(), verbs.ConnParam{}); !errors.Is(err, verbs.ErrRejected) {
		t.Errorf("connecting with no hello: %v", err)
	}

	// A connection that nobody accepts ends with the listener.
	c, err := Dial(t.Context(), p, "host:1")
	must(t, err)
	defer c.Close()
	must(t, l.Close())
	if _, err := c.Read(make([]byte, 1)); !errors.Is(err, verbs.ErrDisconnected) {
		t.Errorf("Read: %v", err)
	}
	if _, err := l.Accept(); !errors.Is(err, net.ErrClosed) {
		t.Errorf("Accept: %v", err)
	}
	if _, err := Dial(t.Context(), p, "host:1"); !errors.Is(err, verbs.ErrRefused) {
		t.Errorf("Dial: %v", err)
	}
}
