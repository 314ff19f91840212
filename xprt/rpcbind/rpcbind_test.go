package rpcbind

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const nfs = 100003

var offered = slices.Concat(
	Mappings("rdma", netip.MustParseAddrPort("[::]:20049"), nfs, 3, 4),
	Mappings("tcp", netip.MustParseAddrPort("192.0.2.1:1"), nfs, 3),
	Mappings("tcp", netip.MustParseAddrPort("0.0.0.0:2049"), nfs, 3),
	Mappings("tcp", netip.MustParseAddrPort("[2001:db8::1]:2050"), nfs, 3),
)

func respond(t *testing.T) *Client {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	ended := make(chan error)
	var r Responder
	go func() { ended <- r.Serve(t.Context(), l) }()
	if err := r.Set(offered); err != nil {
		t.Error(err)
	}
	t.Cleanup(func() {
		if err := <-ended; err != nil {
			t.Error(err)
		}
	})
	return &Client{Addr: l.Addr().String()}
}

// clientOf returns a client of mux, to which it seems to talk at addr.
func clientOf(t *testing.T, mux *oncrpc.Mux, addr string) *Client {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := &stream.Server{Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		req.LocalAddr = netip.MustParseAddrPort(addr)
		mux.ServeRPC(ctx, req, resp)
	})}
	go func() { _ = server.Serve(l) }()
	t.Cleanup(func() { server.Close() })
	return &Client{Dial: func(context.Context, string) (net.Conn, error) {
		conn, err := net.Dial("tcp", l.Addr().String())
		return addressed{conn, net.TCPAddrFromAddrPort(netip.MustParseAddrPort(addr))}, err
	}}
}

// respondOnIPv6 returns a client of a responder that seems to be at 2001:db8::1.
func respondOnIPv6(t *testing.T) *Client {
	return clientOf(t, new(Responder).mux(offered), "[2001:db8::1]:111")
}

func emptyService() service {
	return service{new(oncrpc.Mux), func(*xprt.Request) table { return table{} }}
}

type addressed struct {
	net.Conn
	addr net.Addr
}

func (c addressed) RemoteAddr() net.Addr { return c.addr }

func TestLookup(t *testing.T) {
	onlyVersion3 := emptyService()
	handle(onlyVersion3, 3, procGetAddr, func(table, rpcb) string { return "192.0.2.1.8.3" })
	ipv4, ipv6 := respond(t), respondOnIPv6(t)
	for i, tc := range []struct {
		client           *Client
		network          string
		program, version uint32
		want             uint16
	}{
		{ipv4, "rdma", nfs, 4, 20049},
		{ipv4, "rdma", nfs, 2, 0},
		{ipv4, "tcp", nfs, 3, 2049}, // and not the listener on another address
		{ipv4, "tcp", nfs, 4, 2049},
		{ipv4, "tcp", nfs + 2, 3, 0},
		{ipv6, "rdma", nfs, 3, 20049},
		{ipv6, "tcp", nfs, 3, 2050},
		{ipv6, "tcp", nfs + 2, 3, 0},
		{clientOf(t, onlyVersion3.mux, "192.0.2.1:111"), "tcp", nfs, 3, 2051},
	} {
		port, err := tc.client.Lookup(t.Context(), tc.network, tc.program, tc.version)
		if port != tc.want || (err != nil) != (tc.want == 0) || err != nil && !errors.Is(err, ErrNotRegistered) {
			t.Errorf("case %d: port %d, want %d: %v", i, port, tc.want, err)
		}
	}
	if all, err := ipv4.List(t.Context()); err != nil || len(all) < 3 || all[0].Program != program || !slices.Equal(all[3:], offered) {
		t.Errorf("listed %v: %v", all, err)
	}
}

func TestBadAnswers(t *testing.T) {
	s := emptyService()
	handle(s, 2, procGetAddr, func(table, pmap) uint32 { return 1<<16 + 2049 })
	handle(s, 3, procGetAddr, func(table, rpcb) string { return "\x1b[2J::1.256.1" })
	for _, addr := range []string{"192.0.2.1:111", "[2001:db8::1]:111"} {
		if port, err := clientOf(t, s.mux, addr).Lookup(t.Context(), "tcp", nfs, 3); port != 0 || !errors.Is(err, xprt.ErrBadReply) || strings.Contains(err.Error(), "\x1b") {
			t.Errorf("%s: port %d, %q", addr, port, err)
		}
	}
}

func TestResponderOnlyAnswers(t *testing.T) {
	c := respond(t)
	if err := c.Register(t.Context(), Mappings("tcp", netip.MustParseAddrPort("127.0.0.1:9"), 77, 1)); err == nil {
		t.Error("it took a registration")
	}
	err := c.with(t.Context(), false, func(s *session) error {
		for _, p := range [][2]uint32{{2, 5}, {3, 5}, {4, 5}, {4, 10}} { // CALLIT, BCAST and INDIRECT
			if err := s.call(p[0], p[1], pmap{nfs, 3, 0, 0}, new(struct{})); err != oncrpc.ErrProcUnavail {
				t.Errorf("version %d procedure %d: %v", p[0], p[1], err)
			}
		}
		for args, want := range map[rpcb]string{
			{Program: nfs, Version: 3}:                "127.0.0.1.8.1",
			{Program: nfs, Version: 3, NetID: "rdma"}: "127.0.0.1.78.81",
			{Program: nfs, Version: 3, NetID: "udp"}:  "",
			{Program: nfs, Version: 4, NetID: "tcp"}:  "",
		} {
			var got string
			if err := s.call(4, procGetVersAddr, args, &got); err != nil || got != want {
				t.Errorf("%+v is at %q, want %q: %v", args, got, want, err)
			}
		}
		return nil
	})
	if err != nil {
		t.Error(err)
	}
}

func TestAddressList(t *testing.T) {
	ipv4, ipv6 := respond(t), respondOnIPv6(t)
	for i, tc := range []struct {
		client  *Client
		version uint32
		want    []rpcbEntry
	}{
		{ipv4, 3, []rpcbEntry{{"127.0.0.1.8.1", "tcp", 3, "inet", "tcp"}, {"127.0.0.1.78.81", "rdma", 3, "inet", "rdma"}}},
		{ipv4, 2, nil},
		{ipv6, 4, []rpcbEntry{{"2001:db8::1.78.81", "rdma6", 3, "inet6", "rdma"}}},
	} {
		var all list[rpcbEntry]
		err := tc.client.with(t.Context(), false, func(s *session) error {
			return s.call(4, procGetAddrList, rpcb{Program: nfs, Version: tc.version}, &all)
		})
		var got []rpcbEntry
		for e := all.First; e != nil; e = e.Next {
			got = append(got, e.Value)
		}
		if err != nil || !slices.Equal(got, tc.want) {
			t.Errorf("case %d: %v, want %v: %v", i, got, tc.want, err)
		}
	}
}

func TestLengthsAreCheckedBeforeAllocating(t *testing.T) {
	err := respond(t).with(t.Context(), false, func(s *session) error {
		return s.call(3, procGetAddr, [3]uint32{nfs, 3, 0x7ffffff0}, new(string))
	})
	if !errors.Is(err, oncrpc.ErrGarbageArgs) {
		t.Errorf("a netid of 2 GiB: %v", err)
	}
}

// The longest list that a reply can hold is decoded, though that recurses.
func TestLongList(t *testing.T) {
	const entries = 25_000
	s := emptyService()
	handle(s, 3, procDump, func(table, struct{}) (all list[rpcb]) {
		for range entries {
			all.pushFront(rpcb{Addr: "::.0.1"})
		}
		return all
	})
	if all, err := clientOf(t, s.mux, "192.0.2.1:111").List(t.Context()); len(all) != entries {
		t.Errorf("%d mappings: %v", len(all), err)
	}
}

func TestSilentConnectionsLockNobodyOut(t *testing.T) {
	c := respond(t)
	var silent []net.Conn
	for range maxConns {
		conn, err := net.Dial("tcp", c.Addr)
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		silent = append(silent, conn)
	}
	if _, err := c.Lookup(t.Context(), "tcp", nfs, 3); err != nil {
		t.Error(err)
	}
	if _, err := silent[0].Read(make([]byte, 1)); err != io.EOF {
		t.Errorf("the oldest connection: %v", err)
	}
}

// registry returns a client of a server that takes registrations, except of program 13.
func registry(t *testing.T) *Client {
	var mu sync.Mutex
	var held []Mapping
	s := emptyService()
	for _, procedure := range []uint32{procSet, procUnset} {
		handle(s, 3, procedure, func(_ table, args rpcb) bool {
			mu.Lock()
			defer mu.Unlock()
			addr, err := parseUniversal(args.Addr)
			m := Mapping{args.Program, args.Version, args.NetID, addr}
			held = slices.DeleteFunc(held, m.sameKey)
			if procedure == procSet && m.Program != 13 {
				held = append(held, m)
			}
			return err == nil && m.Program != 13
		})
	}
	handle(s, 3, procDump, func(table, struct{}) list[rpcb] {
		mu.Lock()
		defer mu.Unlock()
		return table{mappings: held}.dump(struct{}{})
	})
	return clientOf(t, s.mux, "127.0.0.1:111")
}

func TestAnnounceRegisters(t *testing.T) {
	host := registry(t)
	holds := func(want []Mapping) {
		t.Helper()
		if got, err := host.List(t.Context()); err != nil || !slices.Equal(got, want) {
			t.Errorf("rpcbind holds %v, want %v: %v", got, want, err)
		}
	}
	stop, err := announce(t.Context(), host, "unused", offered)
	if err != nil {
		t.Fatal(err)
	}
	want := slices.Delete(slices.Clone(offered), 5, 6) // the second address for one key
	holds(want)

	elsewhere := netip.MustParseAddrPort("0.0.0.0:7")
	fresh := Mappings("tcp", elsewhere, 77, 1)
	if err := host.Register(t.Context(), offered); err != nil {
		t.Errorf("the same again, as after a crash: %v", err)
	}
	if err := host.Register(t.Context(), slices.Concat(fresh, Mappings("rdma", elsewhere, nfs, 3))); !errors.Is(err, ErrTaken) || !strings.Contains(err.Error(), "0.0.0.0:20049") {
		t.Errorf("another server's program: %v", err)
	}
	for _, bad := range []Mapping{{13, 1, "tcp", elsewhere}, {78, 1, "tcp6", elsewhere}, {78, 1, "", elsewhere}, {78, 1, "tcp", netip.AddrPort{}}} {
		if host.Register(t.Context(), append(fresh[:1:1], bad)) == nil {
			t.Errorf("%v was registered", bad)
		}
	}
	holds(want)
	if err := errors.Join(stop(), stop(), host.Withdraw(t.Context(), offered)); err != nil {
		t.Error(err)
	}
	holds(nil)
}

func TestStopLeavesASuccessorsMappings(t *testing.T) {
	host := registry(t)
	old, successor := Mappings("tcp", netip.MustParseAddrPort("0.0.0.0:7"), 77, 1), Mappings("tcp", netip.MustParseAddrPort("0.0.0.0:8"), 77, 1)
	stop, err := announce(t.Context(), host, "unused", old)
	if err != nil {
		t.Fatal(err)
	}
	err = errors.Join(host.Withdraw(t.Context(), successor), host.Register(t.Context(), successor), stop())
	if got, _ := host.List(t.Context()); err != nil || !slices.Equal(got, successor) {
		t.Errorf("rpcbind holds %v: %v", got, err)
	}
}

// A cutConn calls cut in place of the third write, which is Register's second SET.
type cutConn struct {
	net.Conn
	writes *atomic.Int32
	cut    func()
}

func (c cutConn) Write(b []byte) (int, error) {
	if c.writes.Add(1) == 3 {
		c.cut()
		return len(b), nil
	}
	return c.Conn.Write(b)
}

func TestCancelledRegisterLeavesNothing(t *testing.T) {
	host := registry(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var writes atomic.Int32
	cutting := &Client{Addr: host.Addr, Dial: func(ctx context.Context, addr string) (net.Conn, error) {
		conn, err := host.Dial(ctx, addr)
		return cutConn{conn, &writes, cancel}, err
	}}
	err := cutting.Register(ctx, offered)
	if got, _ := host.List(t.Context()); !errors.Is(err, context.Canceled) || len(got) != 0 {
		t.Errorf("rpcbind holds %v after: %v", got, err)
	}
}

func TestAnnounceAnswersWhereThereIsNoRpcbind(t *testing.T) {
	none := &Client{Dial: func(context.Context, string) (net.Conn, error) { return nil, io.ErrClosedPipe }}
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	c := &Client{Addr: l.Addr().String()}
	if _, err := announce(t.Context(), none, c.Addr, offered); err == nil || !strings.Contains(err.Error(), "a free port") {
		t.Errorf("on a port in use: %v", err)
	}
	l.Close()
	stop, err := announce(t.Context(), none, c.Addr, offered)
	if err != nil {
		t.Fatal(err)
	}
	if port, err := c.Lookup(t.Context(), "rdma", nfs, 3); port != 20049 {
		t.Errorf("port %d: %v", port, err)
	}
	if err := stop(); err != nil {
		t.Error(err)
	}
	if _, err := c.List(t.Context()); !errors.Is(err, ErrUnreachable) {
		t.Errorf("after stop: %v", err)
	}
}
