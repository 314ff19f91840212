package bridge

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/service"
	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/internal/logqueue"
	"github.com/xprtrdma/xprtrdma/internal/loopback"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/fakedns"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/rpcbind"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// anyPort has a host of its own, so that a port which a test closes stays closed.
var anyPort = netip.AddrPortFrom(loopback.Addr(), 0).String()

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// An answerer is a server's logic: it returns a call's accept_stat and results.
type answerer func(ctx context.Context, m rpcmsg.Method) (stat uint32, results string)

func (a answerer) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	stat, results := a(ctx, rpcmsg.MethodOf(req.Msg))
	resp.Msg = append(rpcmsg.AppendAccepted(nil, binary.BigEndian.Uint32(req.Msg), stat), results...)
}

// only answers the calls of some programs with its name, whose length is a multiple of 4.
func only(name string, programs ...uint32) answerer {
	return func(_ context.Context, m rpcmsg.Method) (uint32, string) {
		if !slices.Contains(programs, m.Program) {
			return rpcmsg.ProgUnavail, ""
		}
		return rpcmsg.Success, name
	}
}

func serveTCP(t *testing.T, h xprt.Handler) netip.AddrPort {
	l, s := must(net.Listen("tcp", anyPort)), &stream.Server{Handler: h}
	var serving sync.WaitGroup
	serving.Go(func() { _ = s.Serve(l) })
	t.Cleanup(func() { _ = s.Close(); serving.Wait() })
	return address.Of(l.Addr())
}

// A rig is a running bridge with an RDMA listener and a TCP one, and its log.
type rig struct {
	*bridge
	stop func() error

	mu     sync.Mutex
	logged sync.Cond
	log    string
}

func (r *rig) Write(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.log += string(p)
	r.logged.Broadcast()
	return len(p), nil
}

// waitFor waits until part is logged, and forgets the log up to there.
func (r *rig) waitFor(part string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for !strings.Contains(r.log, part) {
		r.logged.Wait()
	}
	_, r.log, _ = strings.Cut(r.log, part)
}

// newRig has a host that runs no rpcbind, and a server's host that runs none.
func newRig(to string) *rig {
	r := new(rig)
	r.logged.L = &r.mu
	logger := slog.New(slog.NewTextHandler(r, nil))
	r.bridge = &bridge{to: service.Endpoint{Addr: to}, client: new(xprt.Config), stall: time.Hour, Service: &service.Service{
		Listen:      []service.Endpoint{{Provider: iwarp.New(nil), Addr: anyPort}, {Addr: anyPort}},
		RDMA:        new(xprt.Server),
		TCP:         &stream.Server{Telemetry: xprt.Telemetry{Logger: logger}},
		Drain:       time.Hour,
		Log:         logqueue.New(logger),
		HostRpcbind: rpcbind.Client{Dial: func(context.Context, string) (net.Conn, error) { return nil, errors.New("none runs") }},
		RpcbindPort: "11111",
		Tick:        5 * time.Millisecond,
	}}
	return r
}

// allow writes the allow-list's file, and reads it.
func allow(t *testing.T, b *bridge, text string) {
	if b.Allow.File == "" {
		b.Allow.File = filepath.Join(t.TempDir(), "allow")
	}
	must(0, os.WriteFile(b.Allow.File, []byte(text), 0o600))
	must(b.Allow.Load())
}

func start(t *testing.T, to netip.AddrPort, change func(*bridge)) *rig {
	r := newRig(to.String())
	if change != nil {
		change(r.bridge)
	}
	must(0, r.open(t.Context()))
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error)
	go func() { ended <- r.run(ctx) }()
	r.stop = sync.OnceValue(func() error { cancel(); return <-ended })
	t.Cleanup(func() {
		if err := r.stop(); err != nil {
			t.Error(err)
		}
	})
	return r
}

func dialListener(t *testing.T, l service.Listener, cfg *xprt.Config) (c *xprt.Client, err error) {
	if l.Provider == nil {
		c, err = xprt.DialTCP(t.Context(), nil, l.Addr, cfg)
	} else {
		c, err = xprt.Dial(t.Context(), l.Provider, l.Addr, cfg)
	}
	if err == nil {
		t.Cleanup(func() { _ = c.Close() })
	}
	return c, err
}

// call returns a reply's status, then its results, or else the error.
func call(c *xprt.Client, program, version, procedure uint32) string {
	h := rpcmsg.Call{XID: c.NextXID(), Method: rpcmsg.Method{Program: program, Version: version, Procedure: procedure}}
	reply, err := c.RoundTrip(context.Background(), &xprt.Call{Msg: h.Append(nil)})
	if err != nil {
		return err.Error()
	}
	defer reply.Release()
	stat, results, _ := accepted(reply.Msg)
	return strconv.Itoa(int(stat)) + string(results)
}

func TestFindingMount(t *testing.T) {
	const export = 5
	mountd := serveTCP(t, only("mountd..", cli.MountProgram))
	routed := serveTCP(t, only("routed..", cli.MountProgram))
	var responder rpcbind.Responder
	l := must(net.Listen("tcp", anyPort))
	go func() { _ = responder.Serve(t.Context(), l) }()

	for _, c := range []struct {
		name       string
		server     answerer
		registered func(*rig) netip.AddrPort
		routes     map[uint32]route
		want, log  string
	}{
		{name: "at the server's port", server: only("both", cli.NFSProgram, cli.MountProgram), want: "0both"},
		{name: "through rpcbind", server: only("nfs.", cli.NFSProgram), want: "0mountd.."},
		{name: "by a route", server: only("both", cli.NFSProgram, cli.MountProgram), routes: map[uint32]route{cli.MountProgram: {addr: routed.String()}}, want: "0routed.."},
		{name: "nowhere", server: only("nfs.", cli.NFSProgram), registered: func(*rig) netip.AddrPort { return netip.AddrPort{} }, want: "1", log: "--route mount="},
		{name: "at the bridge", server: only("nfs.", cli.NFSProgram), registered: func(r *rig) netip.AddrPort { return r.Listeners[1].Bound }, want: "1", log: "the bridge itself"},
	} {
		t.Run(c.name, func(t *testing.T) {
			server := serveTCP(t, c.server)
			r := start(t, server, func(cfg *bridge) {
				cfg.routes, cfg.RpcbindPort = c.routes, strconv.Itoa(int(address.Of(l.Addr()).Port()))
			})
			addr, mappings := mountd, []rpcbind.Mapping(nil)
			if c.registered != nil {
				addr = c.registered(r)
			}
			if addr.IsValid() {
				mappings = rpcbind.Mappings("tcp", addr, cli.MountProgram, 3)
			}
			if err := responder.Set(mappings); err != nil {
				t.Fatal(err)
			}
			if got := call(must(dialListener(t, r.Listeners[1], nil)), cli.MountProgram, 3, export); got != c.want {
				t.Errorf("got %q, want %q", got, c.want)
			}
			r.waitFor(c.log)
		})
	}
}

func TestServerThatIgnoresVersions(t *testing.T) {
	const stale, minorMismatch = "\x00\x00\x00\x46", "\x00\x00\x27\x25\x00\x00\x00\x00\x00\x00\x00\x00"
	for compound, want := range map[string]uint32{stale: rpcmsg.ProgMismatch, minorMismatch: rpcmsg.Success} {
		var compounds atomic.Int32
		server := serveTCP(t, answerer(func(_ context.Context, m rpcmsg.Method) (uint32, string) {
			if m.Procedure == 0 {
				return rpcmsg.Success, ""
			}
			compounds.Add(1)
			return rpcmsg.Success, compound
		}))
		for _, l := range start(t, server, nil).Listeners {
			c := must(dialListener(t, l, nil))
			before := compounds.Load()
			if v3 := call(c, cli.NFSProgram, 3, 0); v3 != "0" || compounds.Load() != before {
				t.Errorf("%v: version 3 got %q", l, v3)
			}
			if v4 := call(c, cli.NFSProgram, 4, 0); v4 != strconv.Itoa(int(want)) {
				t.Errorf("%v: version 4 got %q, want %d", l, v4, want)
			}
		}
	}
}

func TestAllowListGuardsEveryListener(t *testing.T) {
	server := serveTCP(t, only("nfs.", cli.NFSProgram))
	r := start(t, server, func(cfg *bridge) {
		cfg.Rpcbind = true
		allow(t, cfg, "127.0.0.1")
	})
	finder := rpcbind.Client{Addr: net.JoinHostPort(hostOf(anyPort), r.RpcbindPort)}
	for _, l := range r.Listeners {
		if port, err := finder.Lookup(t.Context(), l.Network(), cli.NFSProgram, 3); err != nil || port != l.Bound.Port() {
			t.Errorf("the port of %v: %d, %v", l, port, err)
		}
	}
	if port, err := finder.Lookup(t.Context(), "tcp", cli.MountProgram, 3); err != nil || port != r.Listeners[1].Bound.Port() {
		t.Errorf("the port of MOUNT: %d, %v", port, err)
	}
	once := &xprt.Config{Reconnects: xprt.ReconnectNever}
	var clients []*xprt.Client
	for _, l := range r.Listeners {
		c := must(dialListener(t, l, once))
		if got := call(c, cli.NFSProgram, 3, 0); got != "0nfs." {
			t.Errorf("%v: %q", l, got)
		}
		clients = append(clients, c)
	}

	allow(t, r.bridge, "192.0.2.0/24")
	r.waitFor("no longer allowed")
	for _, l := range r.Listeners {
		if c, err := dialListener(t, l, once); err == nil {
			clients = append(clients, c) // TCP's handshake is the kernel's
		}
	}
	for i, c := range clients {
		if got := call(c, cli.NFSProgram, 3, 0); got == "0nfs." {
			t.Errorf("client %d still gets replies", i)
		}
	}
	if port, err := finder.Lookup(t.Context(), "tcp", cli.MountProgram, 3); err == nil {
		t.Errorf("rpcbind still gives a port, %d", port)
	}
	r.waitFor("127.0.0.1 is not in --allow")
}

func TestServerThatStalls(t *testing.T) {
	var frozen sync.RWMutex
	server := serveTCP(t, answerer(func(context.Context, rpcmsg.Method) (uint32, string) {
		frozen.RLock()
		defer frozen.RUnlock()
		return rpcmsg.Success, ""
	}))
	frozen.Lock()
	r := start(t, server, func(cfg *bridge) { cfg.probe, cfg.stall = true, 200*time.Millisecond })
	if err := r.health(t.Context()); err == nil || !strings.Contains(err.Error(), "--stall") {
		t.Errorf("the health of a frozen server: %v", err)
	}
	r.waitFor("the server does not answer")
	answered := make(chan string)
	c := must(dialListener(t, r.Listeners[0], nil))
	go func() { answered <- call(c, cli.NFSProgram, 3, 0) }()
	r.waitFor("the server is stalling")
	frozen.Unlock()
	if got := <-answered; got != "0" {
		t.Errorf("the call that waited got %q", got)
	}
}

func TestHealthFollowsTheServer(t *testing.T) {
	var down atomic.Bool
	server := serveTCP(t, answerer(func(context.Context, rpcmsg.Method) (uint32, string) {
		if down.Load() {
			return rpcmsg.SystemErr, ""
		}
		return rpcmsg.Success, ""
	}))
	r := start(t, server, func(b *bridge) { b.probe = true })
	for _, logged := range []string{"", "the server does not answer", "the server answers again"} {
		r.waitFor(logged)
		if err := r.health(t.Context()); (err != nil) != down.Load() {
			t.Errorf("after %q: %v", logged, err)
		}
		down.Store(!down.Load())
	}
}

func TestDrain(t *testing.T) {
	for drain, finishes := range map[time.Duration]bool{time.Hour: true, time.Millisecond: false} {
		arrived, finish := make(chan struct{}), make(chan struct{})
		server := serveTCP(t, answerer(func(context.Context, rpcmsg.Method) (uint32, string) {
			arrived <- struct{}{}
			<-finish
			return rpcmsg.Success, ""
		}))
		r := start(t, server, func(cfg *bridge) { cfg.Drain = drain })
		idle := must(net.Dial("tcp", r.Listeners[1].Addr))
		defer idle.Close()
		answered := make(chan string, 2)
		for _, l := range r.Listeners {
			c := must(dialListener(t, l, &xprt.Config{Reconnects: xprt.ReconnectNever}))
			go func() { answered <- call(c, cli.NFSProgram, 3, 0) }()
			<-arrived
		}
		go func() { _ = r.stop() }() // the cleanup checks it
		if finishes {
			_, _ = idle.Read(make([]byte, 1)) // The drain begins by closing the idle connections.
		} else {
			must(0, r.stop())
			r.waitFor("were cut off")
		}
		close(finish)
		for range 2 {
			if got := <-answered; (got == "0") != finishes {
				t.Errorf("with a drain of %v, a call got %q", drain, got)
			}
		}
	}
}

func TestBridgeToItself(t *testing.T) {
	l := must(net.Listen("tcp", anyPort))
	addr := address.Of(l.Addr())
	l.Close()
	r := newRig(addr.String())
	r.Listen[1].Addr = addr.String()
	if err := r.open(t.Context()); !errors.Is(err, errOwnAddress) {
		t.Errorf("got %v", err)
	}
}

// The name gives another address at each query, as that of a clustered filer does.
func TestNameStaysWithOneServer(t *testing.T) {
	nodes := [2]netip.Addr{loopback.Addr(), loopback.Addr()}
	if nodes[0] == nodes[1] {
		t.Skip("needs several loopback addresses")
	}
	fakedns.Answer(t, func(n int) netip.Addr { return nodes[n%2] })
	for i, node := range nodes {
		h := only(fmt.Sprint("nfs", i), cli.NFSProgram, cli.MountProgram)
		tcp, rdma := &stream.Server{Handler: h}, &xprt.Server{Handler: h}
		defer tcp.Close()
		defer rdma.Close()
		lt := must(net.Listen("tcp", netip.AddrPortFrom(node, 12049).String()))
		lr := must(xprt.Listen(t.Context(), iwarp.New(nil), netip.AddrPortFrom(node, 12050).String()))
		go func() { _ = tcp.Serve(lt) }()
		go func() { _ = rdma.Serve(lr) }()
	}
	for _, to := range []service.Endpoint{{Addr: "filer.test.:12049"}, {Provider: iwarp.New(nil), Addr: "filer.test.:12050"}} {
		r := start(t, netip.AddrPort{}, func(b *bridge) {
			b.to, b.routes = to, map[uint32]route{cli.MountProgram: {addr: "filer.test.:12049"}}
		})
		answers := map[string]int{}
		for i := range 6 {
			c := must(dialListener(t, r.Listeners[i%2], nil))
			answers[call(c, cli.MountProgram, 3, 0)]++
			answers[call(c, cli.NFSProgram, 3, 0)]++
		}
		if answers["0nfs0"] != 12 && answers["0nfs1"] != 12 {
			t.Errorf("to %v, the answers were %v", to, answers)
		}
		must(0, r.stop())
	}
}
