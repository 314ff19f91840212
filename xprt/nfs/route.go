package nfs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"io/fs"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/internal/reserved"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// A route is one way to the server: a client from one local address to one of the
// server's. Most mounts have one.
type route struct {
	conn   Conn
	client *xprt.Client // nil if conn is the user's
	plain  Conn         // is conn, without Kerberos
	secure *gss.Client  // is conn, if the calls use Kerberos
	server uint64       // the hash of the server's address

	// down is set from a call that could not get through until a probe has.
	down atomic.Bool
}

// errNoRoute says that the routes of a session are all down, while another is not.
var errNoRoute = fmt.Errorf("the session's server cannot be reached: %w", statusBadSession)

// connect dials each route, and fails only if none can be had. It narrows the host
// to an address that has answered, so that MOUNT goes to the same machine.
func (c *caller) connect(ctx context.Context) error {
	if c.Conn != nil {
		c.addRoute(&route{conn: c.Conn})
		return nil
	}
	ctx, cancel := c.withTimeout(ctx)
	defer cancel()
	hosts, sources := []string{c.host}, c.Sources
	for _, server := range c.Servers {
		if !slices.Contains(hosts, server.String()) {
			hosts = append(hosts, server.String())
		}
	}
	if len(sources) == 0 {
		sources = []netip.Addr{c.Source}
	}
	clients := make([]*xprt.Client, max(len(hosts), len(sources)))
	errs := make([]error, len(clients))
	cfg := c.transport(len(clients))
	var dialing sync.WaitGroup
	for i := range clients {
		dialing.Go(func() { clients[i], errs[i] = c.dial(ctx, sources[i%len(sources)], hosts[i%len(hosts)], &cfg) })
	}
	dialing.Wait()
	for i, client := range clients {
		if errs[i] == nil {
			c.addRoute(&route{conn: client, client: client, server: maphash.Comparable(hashSeed, client.RemoteAddr())})
		} else if log := cfg.Telemetry.Logger; log != nil && len(clients) > 1 {
			log.Warn("an address is left out of the mount", "cause", errs[i])
		}
	}
	if c.routes == nil {
		return errs[0]
	}
	c.host = c.routes[0].client.RemoteAddr().Addr().Unmap().String()
	return nil
}

func (c *caller) addRoute(rt *route) {
	if c.Wrap != nil && rt.client != nil {
		rt.conn = c.Wrap(rt.client)
	}
	rt.plain = rt.conn
	c.routes = append(c.routes, rt)
}

// secure makes the calls use a service of Kerberos. No call may be under way.
func (c *caller) secure(service gss.Service) {
	c.Security = service
	for _, rt := range c.routes {
		rt.endContext()
		rt.secure = gss.NewClient(rt.plain, gss.Config{Initiator: c.Kerberos, Target: "nfs@" + c.name, Service: service})
		rt.conn = rt.secure
	}
}

func (rt *route) endContext() {
	if rt.secure != nil {
		_ = rt.secure.Close() // The server drops the context in time anyway.
	}
}

func (rt *route) close() {
	if rt.endContext(); rt.client != nil {
		_ = rt.client.Close() // The mount's calls have ended, so nothing is left to fail.
	}
}

// allocator returns the provider whose memory the calls can use as it is, or nil.
func (c *caller) allocator() verbs.Allocator {
	if c.Provider != nil && !c.TCP {
		return c.Provider
	}
	if client := c.routes[0].client; client != nil && len(c.routes) == 1 {
		if conns := client.Conns(); len(conns) > 0 && conns[0].Verbs.Provider != nil {
			return conns[0].Verbs.Provider
		}
	}
	return nil
}

// transport returns the settings of each of so many clients. A lone one keeps trying.
// One of several gives up soon, since its calls have somewhere else to go.
func (s *settings) transport(routes int) xprt.Config {
	cfg := s.Transport
	if s.TCP {
		cfg.TLS = s.TLS
	}
	if routes == 1 {
		cfg.Reconnects = cmp.Or(cfg.Reconnects, xprt.ReconnectForever)
		return cfg
	}
	cfg.Reconnects = cmp.Or(cfg.Reconnects, 1)
	cfg.KeepAlive = cmp.Or(cfg.KeepAlive, 2*time.Second)
	cfg.ConnectTimeout = cmp.Or(cfg.ConnectTimeout, 5*time.Second)
	return cfg
}

func (s *settings) dial(ctx context.Context, source netip.Addr, host string, cfg *xprt.Config) (client *xprt.Client, err error) {
	if !s.TCP {
		p := s.Provider
		if p == nil {
			if p, err = provider.New("auto", &provider.Config{Source: source, TLS: s.TLS}); err != nil {
				return nil, err
			}
		}
		client, err = xprt.Dial(ctx, p, net.JoinHostPort(host, cmp.Or(s.port, address.RDMAPort)), cfg)
		if err == nil && s.TLS != nil && s.Provider != nil && !inTLS(client) {
			_ = client.Close() // It has carried nothing.
			return nil, fmt.Errorf("%w: TLS is asked for, and the %s Provider has none; leave that nil, or give iwarp's Config the TLS", fs.ErrInvalid, p.Name())
		}
		return client, err
	}
	// Many servers take calls only from a reserved port.
	dialer := &reserved.Dialer{Source: source, First: reserved.Prefer}
	client, err = xprt.DialTCP(ctx, dialer.Dial, net.JoinHostPort(host, cmp.Or(s.port, address.TCPPort)), cfg)
	if s.port != "" || !errors.Is(err, syscall.ECONNREFUSED) {
		return client, err
	}
	port, lookupErr := s.findPort(ctx, host, nfsproto.ProgramNFS)
	if lookupErr != nil {
		return nil, err
	}
	return xprt.DialTCP(ctx, dialer.Dial, net.JoinHostPort(host, strconv.Itoa(int(port))), cfg)
}

func inTLS(client *xprt.Client) bool {
	conns := client.Conns()
	return len(conns) > 0 && conns[0].Verbs.TLS != nil
}

// pick chooses among the request's routes, and prefers one that is not down.
func (c *caller) pick(r *request) *route {
	if len(r.routes) == 1 {
		return r.routes[0]
	}
	first := r.sticky.hash()
	if r.sticky == "" {
		first = c.turn.Add(1)
	}
	n := uint64(len(r.routes))
	for i := range n {
		if rt := r.routes[(first%n+i)%n]; rt.isUp() {
			return rt
		}
	}
	return r.routes[c.turn.Add(1)%n]
}

func (rt *route) isUp() bool { return !rt.down.Load() }

// sendByAnyRoute makes the request's call. Where there are several routes and one
// fails, it makes the same call by the next.
func (c *caller) sendByAnyRoute(ctx context.Context, r *request) (*xprt.Reply, error) {
	for sent := false; ; {
		r.route = c.pick(r)
		r.args.SetWord(0, r.route.conn.NextXID())
		r.sendings.count.Store(0)
		reply, err := r.route.conn.RoundTrip(ctx, &r.call)
		r.repeated = r.repeated || r.sendings.count.Load() > 1
		if err == nil || len(c.routes) == 1 || !isRouteFailure(ctx, r, err) {
			if sent {
				err = mayHaveRun(err)
			}
			return reply, err
		}
		c.markDown(r.route)
		if errors.Is(err, xprt.ErrMayHaveRun) {
			sent, r.repeated = true, r.call.BeforeSend != nil
			r.forgetSendings()
		}
		switch {
		case slices.ContainsFunc(r.routes, (*route).isUp):
		case slices.ContainsFunc(c.routes, (*route).isUp):
			return nil, errNoRoute
		default:
			if err := c.backOff(ctx, &r.pacer, err); err != nil && sent {
				return nil, mayHaveRun(err)
			} else if err != nil {
				return nil, err
			}
		}
	}
}

// forgetSendings leaves the request's sendings to the transport, which still has them.
func (r *request) forgetSendings() {
	r.sendings = newSendings()
	if r.call.BeforeSend != nil {
		r.call.BeforeSend = r.sendings.beforeSend
	}
	if r.call.Settled != nil {
		r.call.Settled = r.sendings.settled
	}
}

// isRouteFailure reports whether a call's error lies with its connection, and not
// with the call or its caller.
func isRouteFailure(ctx context.Context, r *request, err error) bool {
	if ctx.Err() != nil || !r.deadline.IsZero() && !time.Now().Before(r.deadline) {
		return false
	}
	return !slices.ContainsFunc([]error{xprt.ErrBadReply, xprt.ErrChunk, xprt.ErrTooLarge, xprt.ErrInvalidCall, gss.ErrAuth}, func(kind error) bool {
		return errors.Is(err, kind)
	})
}

// markDown takes a route out of use until it has answered a NULL call.
func (c *caller) markDown(rt *route) {
	if rt.down.Swap(true) {
		return
	}
	c.background.spawn(func() {
		header := rpcmsg.Call{Method: rpcmsg.Method{Program: nfsproto.ProgramNFS, Version: 3}} // Any answer will do.
		for p := new(pacer); c.backOff(c.life, p, errNoRoute) == nil; {
			header.XID = rt.plain.NextXID()
			if reply, err := rt.plain.RoundTrip(c.life, &xprt.Call{Msg: header.Append(nil), Deadline: c.deadline()}); err == nil {
				reply.Release()
				rt.down.Store(false)
				return
			}
		}
	})
}
