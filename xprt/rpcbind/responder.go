package rpcbind

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

const (
	maxConns   = 256
	maxMessage = 256 << 10 // a DUMP of about 4,000 mappings
)

// A Responder answers look-ups, in versions 2, 3 and 4 of the protocol, for a
// host that runs no rpcbind. It takes no registrations, forwards no calls, and
// has no UDP side that could reflect traffic. The zero Responder is ready, and
// its methods are safe for concurrent use.
type Responder struct {
	mu       sync.Mutex
	mappings []Mapping
}

// Set replaces the mappings. Of several for one program, version and netid, a
// client is given that of the address it connected to. Set fails, and changes
// nothing, if a mapping lacks an address or a port, or has a netid that does not
// suit its address.
func (r *Responder) Set(mappings []Mapping) error {
	if err := check(mappings); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.mappings = slices.Clone(mappings)
	return nil
}

// Serve answers the connections of l, and may serve several listeners at once.
// To keep some hosts out, give it a listener that does not return theirs.
//
// It returns nil when ctx ends, once it has closed l and the connections. A
// connection is closed when 256 later ones have come, so silent ones lock
// nobody out.
func (r *Responder) Serve(ctx context.Context, l net.Listener) error {
	server := &stream.Server{
		Handler:      r.mux(Mappings("tcp", address.Of(l.Addr()), program, 4, 3, 2)),
		MaxCalls:     1,
		MaxMessage:   maxMessage,
		MemoryBudget: 16 * maxMessage,
	}
	defer server.Close()
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(&recentListener{Listener: l}); ctx.Err() == nil {
		return fmt.Errorf("rpcbind: %w", err)
	}
	return nil
}

// A recentListener lets only its latest maxConns connections stay open. One
// goroutine accepts.
type recentListener struct {
	net.Listener
	conns []net.Conn // newest first
}

func (l *recentListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	l.conns = slices.Insert(l.conns, 0, conn)
	if len(l.conns) > maxConns {
		_ = l.conns[maxConns].Close() // It has usually ended long ago.
		l.conns = slices.Delete(l.conns, maxConns, maxConns+1)
	}
	return conn, nil
}

// A table is what a responder tells one client at one moment.
type table struct {
	mappings []Mapping

	// local is the address that the client connected to. A mapping for all
	// addresses is reported with that one.
	local netip.Addr
}

// mux returns the handler for a listener, whose own mappings come first.
func (r *Responder) mux(own []Mapping) *oncrpc.Mux {
	s := service{new(oncrpc.Mux), func(req *xprt.Request) table {
		r.mu.Lock()
		defer r.mu.Unlock()
		return table{slices.Concat(own, r.mappings), req.LocalAddr.Addr()}
	}}
	handle(s, 2, procSet, refuse[pmap])
	handle(s, 2, procUnset, refuse[pmap])
	handle(s, 2, procGetAddr, table.getPort)
	handle(s, 2, procDump, table.dumpPorts)
	for _, version := range []uint32{3, 4} {
		handle(s, version, procSet, refuse[rpcb])
		handle(s, version, procUnset, refuse[rpcb])
		handle(s, version, procGetAddr, func(t table, args rpcb) string { return t.getAddr(args, false) })
		handle(s, version, procDump, table.dump)
		handle(s, version, procGetTime, func(table, struct{}) uint32 { return uint32(time.Now().Unix()) })
	}
	handle(s, 4, procGetVersAddr, func(t table, args rpcb) string { return t.getAddr(args, true) })
	handle(s, 4, procGetAddrList, table.getAddrList)
	return s.mux
}

// A service is a mux whose procedures answer from a table.
type service struct {
	mux      *oncrpc.Mux
	tableFor func(*xprt.Request) table
}

func handle[Args, Result any](s service, version, procedure uint32, answer func(table, Args) Result) {
	s.mux.HandleRaw(oncrpc.Procedure{Program: program, Version: version, Number: procedure}, func(_ context.Context, req *oncrpc.Request) error {
		var args Args
		if err := req.Decode(&message{&args}); err != nil {
			return err
		}
		return req.Encode(&message{answer(s.tableFor(req.Raw), args)})
	})
}

func refuse[Args any](table, Args) bool { return false }

// find returns the address to give the client, or the zero AddrPort. Unless
// exact is set, another version of the program will do, so that the client
// learns from the program itself which versions there are.
func (t table) find(want Mapping, exact bool) (best netip.AddrPort) {
	bestRank := 0
	for _, m := range t.mappings {
		if m.Program != want.Program || m.NetID != want.NetID || exact && m.Version != want.Version {
			continue
		}
		addr, rank := m.Addr, 1
		if addr.Addr().IsUnspecified() && addr.Addr().BitLen() == t.local.BitLen() {
			addr = netip.AddrPortFrom(t.local, addr.Port())
		}
		if addr.Addr().WithZone("") == t.local.WithZone("") {
			rank++
		}
		if m.Version == want.Version {
			rank += 2
		}
		if rank > bestRank {
			best, bestRank = addr, rank
		}
	}
	return best
}

func (t table) getPort(args pmap) uint32 {
	if args.Protocol != protoTCP {
		return 0
	}
	return uint32(t.find(Mapping{Program: args.Program, Version: args.Version, NetID: netID("tcp", t.local)}, false).Port())
}

// getAddr heeds the netid that the call names. RFC 1833, section 2.2.1, takes
// that of the call's transport instead, but would then send a client that asks
// for RDMA or UDP to a TCP port.
func (t table) getAddr(args rpcb, exact bool) string {
	want := Mapping{Program: args.Program, Version: args.Version, NetID: args.NetID}
	if want.NetID == "" {
		want.NetID = netID("tcp", t.local)
	}
	if addr := t.find(want, exact); addr.IsValid() {
		return universal(addr)
	}
	return ""
}

// getAddrList gives one version's address on each transport of the family that
// the client came by, as Linux's rpcbind does.
func (t table) getAddrList(args rpcb) (all list[rpcbEntry]) {
	family := "inet"
	if t.local.Is6() {
		family = "inet6"
	}
	for _, network := range []string{"rdma", "tcp"} {
		want := Mapping{Program: args.Program, Version: args.Version, NetID: netID(network, t.local)}
		if addr := t.find(want, true); addr.IsValid() {
			all.pushFront(rpcbEntry{universal(addr), want.NetID, orderedConnections, family, network})
		}
	}
	return all
}

func (t table) dump(struct{}) (all list[rpcb]) {
	for _, m := range slices.Backward(t.mappings) {
		all.pushFront(rpcb{m.Program, m.Version, m.NetID, universal(m.Addr), "unknown"})
	}
	return all
}

// dumpPorts lists what version 2 can express, which is TCP on IPv4.
func (t table) dumpPorts(struct{}) (all list[pmap]) {
	for _, m := range slices.Backward(t.mappings) {
		if m.NetID == "tcp" {
			all.pushFront(pmap{m.Program, m.Version, protoTCP, uint32(m.Addr.Port())})
		}
	}
	return all
}
