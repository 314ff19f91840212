//go:build lab

package ibv_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/testkit/rxewindows"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/ibv"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// inGuests runs test inside each guest, in a process of its own.
func inGuests(t *testing.T, test func(*testing.T, *lab.Guest)) {
	if lab.Inside() {
		lab.Each(t, test)
		return
	}
	binary, name := lab.BuildIBVTest(t, "integration/ibv", "lab"), t.Name()
	lab.Each(t, func(t *testing.T, g *lab.Guest) { t.Log(g.RunTests(t, binary, "^"+name+"$")) })
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// serve serves the test program. stopped gets the error of Serve.
func serve(t *testing.T, p verbs.Provider, host string) (s *xprt.Server, addr string, stopped <-chan error) {
	t.Helper()
	l, err := xprt.Listen(t.Context(), p, net.JoinHostPort(host, "0"))
	must(t, err)
	s = &xprt.Server{Handler: &testprog.Handler{}, Credits: 8}
	result := make(chan error, 1)
	go func() { result <- s.Serve(l) }()
	t.Cleanup(func() { s.Close() })
	return s, l.Info().LocalAddr.String(), result
}

// echo makes calls with a Read and a Write chunk on a new connection.
func echo(ctx context.Context, p verbs.Provider, addr string, cfg load.Config) error {
	c, err := xprt.Dial(ctx, p, addr, &xprt.Config{Credits: 8, Reconnects: xprt.ReconnectNever})
	if err != nil {
		return err
	}
	defer c.Close()
	cfg.Procedure, cfg.Size, cfg.Verify = testprog.Echo, 9000, true
	_, err = load.Run(ctx, c, cfg)
	return err
}

// eventually waits for what the kernel does in the background.
func eventually(t *testing.T, get func() string, want string) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(100 * time.Millisecond) {
		if got := get(); got == want {
			return
		} else if time.Now().After(deadline) {
			t.Fatalf("got %q, want %q", got, want)
		}
	}
}

func descriptors(t *testing.T) int {
	list, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	return len(list)
}

// resources counts the objects of the guest's devices by their kind. It leaves out
// contexts, since librdmacm keeps the one that it opens.
func resources(t *testing.T, g *lab.Guest) map[string]int {
	counts, shown := make(map[string]int), g.Run(t, "rdma resource show")
	for _, match := range regexp.MustCompile(` (pd|cq|qp|cm_id|mr|srq) (\d+)`).FindAllStringSubmatch(shown, -1) {
		n, err := strconv.Atoi(match[2])
		must(t, err)
		counts[match[1]] += n
	}
	if len(counts) < 5 {
		t.Fatalf("cannot read the counts in %q", shown)
	}
	return counts
}

func TestThousandConnections(t *testing.T) {
	inGuests(t, func(t *testing.T, g *lab.Guest) {
		defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
		// On rxe, half of them use windows.
		providers := []verbs.Provider{ibv.New(nil), ibv.New(nil)}
		rxewindows.Allow(providers[1])
		run := func(each int) {
			s, addr, _ := serve(t, providers[0], g.Addr)
			defer s.Close()
			var group sync.WaitGroup
			for i := range 4 {
				group.Go(func() {
					for range each {
						if err := echo(t.Context(), providers[i%2], addr, load.Config{Count: 1}); err != nil {
							t.Error(err)
							return
						}
					}
				})
			}
			group.Wait()
		}
		before := resources(t, g)
		run(1)
		open := descriptors(t)
		run(250)
		// A count may fall, since the kernel may still have been freeing an earlier test's.
		eventually(t, func() (grown string) {
			for kind, n := range resources(t, g) {
				if n > before[kind] {
					grown += fmt.Sprintf("%d more of %s; ", n-before[kind], kind)
				}
			}
			return grown
		}, "")
		if now := descriptors(t); now > open {
			t.Errorf("%d descriptors are open, and were %d", now, open)
		}
		// Linux 6.1 says the first whenever a port is queried. The rest come when the host holds the guest up.
		harmless := regexp.MustCompile(`.* (speed is unknown|hrtimer:|clocksource:|tsc:|sched_clock:|sched:|hogged CPU).*\n?`)
		if log := harmless.ReplaceAllString(g.KernelLog(t), ""); log != "" {
			t.Errorf("the kernel logged:\n%s", log)
		}
	})
}

// siw dials from a TCP port that the connection manager has chosen, and here TCP
// has one in eight of those.
func TestPortsTakenInTCP(t *testing.T) {
	inGuests(t, func(t *testing.T, g *lab.Guest) {
		const setting, first, ports = "/proc/sys/net/ipv4/ip_local_port_range", 25000, 64
		p := ibv.New(nil)
		_, addr, _ := serve(t, p, g.Addr)
		for port := first; port < first+ports; port += 8 {
			l, err := net.ListenTCP("tcp", &net.TCPAddr{Port: port})
			must(t, err)
			defer l.Close()
		}
		usual, err := os.ReadFile(setting)
		must(t, err)
		must(t, os.WriteFile(setting, fmt.Appendf(nil, "%d %d", first, first+ports-1), 0))
		defer func() { must(t, os.WriteFile(setting, usual, 0)) }()
		for range 40 {
			must(t, echo(t.Context(), p, addr, load.Config{Count: 1}))
		}
	})
}

// traffic starts endless calls. ended waits for the error that ends them.
func traffic(t *testing.T, p verbs.Provider, addr string) (ended func() error) {
	t.Helper()
	result, flowing := make(chan error, 1), make(chan struct{})
	started := sync.OnceFunc(func() { close(flowing) })
	go func() {
		result <- echo(t.Context(), p, addr, load.Config{Depth: 4, Progress: func(r *load.Result) {
			if r.Calls > 0 {
				started()
			}
		}})
	}()
	select {
	case <-flowing:
	case err := <-result:
		t.Fatal(err)
	}
	return func() (err error) {
		select {
		case err = <-result:
		case <-time.After(time.Minute):
		}
		if err == nil {
			t.Fatal("the calls did not fail")
		}
		return err
	}
}

// TestLinkDelete removes the device under a process that goes on running, once
// during traffic and once when it is idle. A removal that is held up fails by
// its timeout.
func TestLinkDelete(t *testing.T) {
	inGuests(t, func(t *testing.T, g *lab.Guest) {
		replace := func() {
			t.Log(g.Run(t, `TIMEFORMAT='rdma link delete took %%R s'; { time rdma link delete %s; } &
				for i in $(seq 60); do kill -0 $! 2>/dev/null || { wait $!; exit; }; sleep 0.5; done; exit 1`, g.Device))
			g.Run(t, "rdma link add %s type %s netdev eth0", g.Device, g.Driver)
		}
		p := ibv.New(nil)
		_, everywhere, _ := serve(t, p, "")
		s, addr, stopped := serve(t, p, g.Addr)
		ended := traffic(t, p, addr)
		replace()
		t.Log(ended())
		if err := <-stopped; err == nil || !strings.Contains(err.Error(), "removed") {
			t.Errorf("Serve returned %v, want the removal", err)
		}
		s.Close()

		// A listener on every address takes up each new device.
		addr = strings.Replace(everywhere, "[::]", g.Addr, 1)
		must(t, echo(t.Context(), p, addr, load.Config{Count: 3}))
		replace()
		must(t, echo(t.Context(), p, addr, load.Config{Count: 3}))
	})
}

// A failover ends the connections on a bond, and its listener carries on.
func TestBondFailover(t *testing.T) {
	inGuests(t, func(t *testing.T, g *lab.Guest) {
		const host = "203.0.113.1"
		g.Run(t, `ip link add lag0 type bond mode active-backup fail_over_mac active
			for port in port0 port1; do ip link add $port type dummy; ip link set $port master lag0; done
			ip addr add %s/24 dev lag0; ip link set lag0 up
			rdma link add onlag type %s netdev lag0`, host, g.Driver)
		t.Cleanup(func() { g.Run(t, "rdma link delete onlag; for l in lag0 port0 port1; do ip link del $l; done") })
		p := ibv.New(nil)
		_, addr, stopped := serve(t, p, host)
		ended := traffic(t, p, addr)
		g.Run(t, "ip link set lag0 type bond active_slave port1")
		// The server's end may hear of it first and hang up, or the device may fail a request before either does.
		if err := ended(); !errors.Is(err, verbs.ErrDisconnected) && !strings.Contains(err.Error(), "address has moved") &&
			!strings.Contains(err.Error(), "its link changed") && !strings.Contains(err.Error(), "LOC_QP_OP_ERR") {
			t.Errorf("the calls ended with: %v", err)
		}
		if g.Driver == "siw" && g.Linux61(t) { // where the address never comes back to the device
			if err := <-stopped; !errors.Is(err, ibv.ErrNoDevice) {
				t.Errorf("Serve returned %v", err)
			}
			return
		}
		eventually(t, func() string {
			select {
			case err := <-stopped:
				t.Fatal(err)
			default:
			}
			if err := echo(t.Context(), p, addr, load.Config{Count: 1}); errors.Is(err, verbs.ErrRefused) || errors.Is(err, verbs.ErrRejected) {
				return "not listening yet"
			} else if err != nil {
				return err.Error()
			}
			return "served"
		}, "served")
	})
}
