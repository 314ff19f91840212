package rpcbind

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

// localSocket is where the host's rpcbind takes registrations. It learns there
// who the caller is, and by default refuses them on any other transport.
const localSocket = "/var/run/rpcbind.sock"

// timeout bounds one method of a Client.
const timeout = 30 * time.Second

// A Client talks to one host's rpcbind. Each method makes a connection of its
// own, and gives up after 30 s. The zero Client talks to this host's.
type Client struct {
	// Addr is the host, with a port if that is not 111. If it is empty, look-ups
	// go to 127.0.0.1, and registrations to /var/run/rpcbind.sock.
	Addr string

	// Dial, if set, makes every connection, for example from a chosen address.
	// With an empty Addr it is given 127.0.0.1:111, for registrations too.
	Dial func(ctx context.Context, addr string) (net.Conn, error)
}

// A session is one connection to rpcbind.
type session struct {
	ctx  context.Context
	conn xprt.RoundTripper
	peer netip.Addr
}

// with runs f on a new connection. changes says that f registers or withdraws.
func (c *Client) with(ctx context.Context, changes bool, f func(*session) error) error {
	network, addr := "tcp", c.Addr
	if addr == "" {
		addr = "127.0.0.1"
	}
	if _, _, err := net.SplitHostPort(addr); err != nil {
		addr = net.JoinHostPort(strings.Trim(addr, "[]"), port)
	}
	if changes && c.Addr == "" && c.Dial == nil {
		network, addr = "unix", localSocket
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	s := &session{ctx: ctx}
	dial := func(ctx context.Context, addr string) (conn net.Conn, err error) {
		if c.Dial != nil {
			conn, err = c.Dial(ctx, addr)
		} else {
			conn, err = new(net.Dialer).DialContext(ctx, network, addr)
		}
		if err == nil {
			s.peer = address.Of(conn.RemoteAddr()).Addr()
		}
		return conn, err
	}
	conn, err := xprt.DialTCP(ctx, dial, addr, &xprt.Config{Reconnects: xprt.ReconnectNever, MaxMessage: 1 << 20})
	if err != nil {
		return fmt.Errorf("%w: %w", ErrUnreachable, err)
	}
	defer conn.Close()
	s.conn = conn
	if err := f(s); err != nil {
		return fmt.Errorf("rpcbind at %s: %w", addr, err)
	}
	return nil
}

func (s *session) call(version, procedure uint32, args, result any) error {
	return oncrpc.NewClient(s.conn, program, version, nil).Call(s.ctx, procedure, &message{args}, &message{result})
}

// Lookup returns the port of a program on a network, "rdma" or "tcp", in the
// address family by which rpcbind was reached. On TCP it may be the port of
// another version of the program, whose refusal then lists the versions there are.
func (c *Client) Lookup(ctx context.Context, network string, program, version uint32) (port uint16, err error) {
	if network != "rdma" && network != "tcp" {
		return 0, fmt.Errorf(`rpcbind: the network must be "rdma" or "tcp", and is %q`, network)
	}
	err = c.with(ctx, false, func(s *session) (err error) {
		want := Mapping{Program: program, Version: version, NetID: netID(network, s.peer)}
		if port, err = s.lookup(network, want); err == nil && port == 0 {
			return fmt.Errorf("%s is %w", want.key(), ErrNotRegistered)
		}
		return err
	})
	return port, err
}

// lookup returns 0 for a program that is not registered.
func (s *session) lookup(network string, want Mapping) (uint16, error) {
	// GETADDR answers for the transport that it came on, whatever netid it names
	// (RFC 1833, section 2.2.1), so only the whole table shows RDMA.
	if network == "rdma" {
		found, err := s.find(want)
		return found.Addr.Port(), err
	}
	// Version 2 is the one that every server has, but it knows only IPv4.
	first, second := s.getPort, s.getAddr
	if s.peer.Is6() {
		first, second = second, first
	}
	port, err := first(want)
	if _, ok := errors.AsType[oncrpc.VersionError](err); ok {
		return second(want)
	}
	return port, err
}

func (s *session) getPort(want Mapping) (uint16, error) {
	var port uint32
	err := s.call(2, procGetAddr, pmap{Program: want.Program, Version: want.Version, Protocol: protoTCP}, &port)
	if port > math.MaxUint16 {
		return 0, fmt.Errorf("%w: the port is %d", xprt.ErrBadReply, port)
	}
	return uint16(port), err
}

func (s *session) getAddr(want Mapping) (uint16, error) {
	var text string
	if err := s.call(3, procGetAddr, rpcb{Program: want.Program, Version: want.Version, NetID: want.NetID}, &text); err != nil || text == "" {
		return 0, err
	}
	addr, err := parseUniversal(text)
	if err != nil {
		return 0, fmt.Errorf("%w: %w", xprt.ErrBadReply, err)
	}
	return addr.Port(), nil
}

// List returns all the mappings that have an IP address. It needs a server that
// has version 3 of the protocol.
func (c *Client) List(ctx context.Context) (mappings []Mapping, err error) {
	err = c.with(ctx, false, func(s *session) (err error) {
		mappings, err = s.dump()
		return err
	})
	return mappings, err
}

func (s *session) dump() ([]Mapping, error) {
	var all list[rpcb]
	err := s.call(3, procDump, struct{}{}, &all)
	var mappings []Mapping
	for e := all.First; e != nil; e = e.Next {
		if addr, err := parseUniversal(e.Value.Addr); err == nil {
			mappings = append(mappings, Mapping{e.Value.Program, e.Value.Version, e.Value.NetID, addr})
		}
	}
	return mappings, err
}

// find returns the mapping with want's key, or the zero Mapping.
func (s *session) find(want Mapping) (Mapping, error) {
	all, err := s.dump()
	if i := slices.IndexFunc(all, want.sameKey); i >= 0 {
		return all[i], nil
	}
	return Mapping{}, err
}

// Register adds mappings: all of them, or after a refusal none. rpcbind holds
// one address for each program, version and netid, so of several the first
// counts.
//
// It never replaces a mapping with another address, which may be a running
// server's: the error then matches [ErrTaken]. A server whose port changes from
// run to run can call [Client.Withdraw] first, to clear what a crash left.
func (c *Client) Register(ctx context.Context, mappings []Mapping) error {
	if err := check(mappings); err != nil {
		return err
	}
	var tried []Mapping
	err := c.with(ctx, true, func(s *session) error {
		before, err := s.dump()
		if err != nil {
			return err
		}
		var missing []Mapping
		for i, m := range mappings {
			switch held := slices.IndexFunc(before, m.sameKey); {
			case slices.ContainsFunc(mappings[:i], m.sameKey):
			case held < 0:
				missing = append(missing, m)
			case before[held] != m:
				return fmt.Errorf("%s is %w, at %v; if no server is there, `rpcinfo -d %d %d` removes it", m.key(), ErrTaken, before[held].Addr, m.Program, m.Version)
			}
		}
		for _, m := range missing {
			tried = append(tried, m)
			if err := s.change(procSet, m); err != nil {
				return fmt.Errorf("registering %s: %w", m.key(), err)
			}
		}
		return nil
	})
	if err != nil && len(tried) > 0 {
		// The failure may be the end of ctx or of the connection, and the last SET may have run.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoTimeout)
		defer cancel()
		_ = c.withdrawOwn(ctx, tried) // the first error is the one to report
	}
	return err
}

// undoTimeout bounds the removal of what a Register that failed has added.
const undoTimeout = 2 * time.Second

// Withdraw removes what is registered for the program, version and netid of
// each mapping, at whatever address. One that is not there is no error.
func (c *Client) Withdraw(ctx context.Context, mappings []Mapping) error {
	return c.withdraw(ctx, func(held Mapping) bool { return slices.ContainsFunc(mappings, held.sameKey) })
}

// withdrawOwn is Withdraw, but leaves a key that another server has taken over.
func (c *Client) withdrawOwn(ctx context.Context, mappings []Mapping) error {
	return c.withdraw(ctx, func(held Mapping) bool { return slices.Contains(mappings, held) })
}

func (c *Client) withdraw(ctx context.Context, chosen func(Mapping) bool) error {
	return c.with(ctx, true, func(s *session) error {
		held, err := s.dump()
		for _, m := range held {
			if !chosen(m) {
				continue
			}
			if cause := s.change(procUnset, m); cause != nil {
				err = errors.Join(err, fmt.Errorf("withdrawing %s: %w", m.key(), cause))
			}
		}
		return err
	})
}

// change calls SET or UNSET.
func (s *session) change(procedure uint32, m Mapping) error {
	var done bool
	err := s.call(3, procedure, rpcb{m.Program, m.Version, m.NetID, universal(m.Addr), strconv.Itoa(os.Getuid())}, &done)
	if err == nil && !done {
		return errors.New("refused; rpcbind takes changes on its Unix socket, and only from root or the user who made the mapping")
	}
	return err
}
