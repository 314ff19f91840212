package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/xprtrdma/xprtrdma/internal/pin"
	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/internal/budget"
)

// ToRDMA is a handler that passes calls on to an RDMA server. Each client
// connection gets an [xprt.Client] of its own, at its first call, and stays up
// while that reconnects. A call that fails is answered with SYSTEM_ERR.
//
// If a client repeats a call that the server has left unanswered for 20 s, the
// repeat is passed on by a connection of its own, and the first reply counts.
//
// A call with RPCSEC_GSS cannot be sent again, because the server drops a repeated
// sequence number in silence (RFC 2203, section 5.3.3.1) and only the client can
// sign a new one. If the RDMA connection is lost under such a call, or its
// repeat is due, the client is disconnected, so that it sends the call again itself.
//
// Provider and Addr must be set. The fields must not change once a method has
// been called.
type ToRDMA struct {
	Provider verbs.Provider

	// Addr is the server's host and port, which is 20049 by default. A name is
	// resolved until one of its addresses has answered, and all clients then go there.
	Addr string

	// Config has the settings of each client, and may be nil. With
	// [xprt.ReconnectForever], calls other than NULL also wait for the first
	// connection. Unless it has a Backchannel, the server's calls go to the
	// client. Its Logger gets the reasons for failures.
	Config *xprt.Config

	// Binding finds the payloads in calls and replies, and bounds replies.
	Binding xprt.Binding

	// MaxReply is the Reply chunk to offer for a call that the binding does not
	// bound. A longer reply fails its call. The default is 1 MiB and 64 KiB.
	MaxReply int

	once     sync.Once
	cfg      xprt.Config
	log      *logger
	sessions *sessions[*uplink]
	server   pin.Server
}

func (g *ToRDMA) init() {
	if g.Config != nil {
		g.cfg = *g.Config
	}
	g.cfg.MaxMessage = cmp.Or(g.cfg.MaxMessage, defaultMaxMessage)
	g.log, g.sessions = newLogger(g.cfg.Telemetry.Logger), newSessions(g.open)
}

// An uplink is a session's client.
type uplink struct {
	*xprt.Client

	// memory has the room that the calls offer for their replies, since a small call
	// can ask for megabytes. Repeats have an account of their own, because the calls
	// that they repeat may hold all of the first.
	memory, repeatMemory *budget.Account
	repeats              *semaphore.Weighted
	server               *counters // may be nil
}

func (*uplink) alive() bool { return true } // it reconnects by itself

// configFor returns the settings for a client of the session.
func (g *ToRDMA) configFor(s *session[*uplink]) xprt.Config {
	cfg := g.cfg
	if cfg.Backchannel == nil {
		cfg.Backchannel = s
	}
	return cfg
}

// dial connects to the server that answered first, wherever its name leads by now.
func (g *ToRDMA) dial(ctx context.Context, cfg *xprt.Config) (*xprt.Client, error) {
	return pin.Dial(&g.server, g.Addr, func(addr string) (*xprt.Client, netip.Addr, error) {
		c, err := xprt.Dial(ctx, g.Provider, addr, cfg)
		if err != nil {
			return nil, netip.Addr{}, err
		}
		return c, c.RemoteAddr().Addr(), nil
	})
}

// RemoteAddr returns Addr, with the address that has answered in place of a name.
func (g *ToRDMA) RemoteAddr() string { return g.server.Addr(g.Addr) }

func (g *ToRDMA) open(s *session[*uplink]) (*uplink, error) {
	if g.Provider == nil {
		return nil, errors.New("stream: ToRDMA has no Provider")
	}
	cfg := g.configFor(s)
	c, err := g.dial(s.ctx, &cfg)
	if err != nil {
		return nil, err
	}
	g.sessions.workers.Go(func() {
		<-s.ctx.Done()
		_ = c.Close() // it has nothing to report
	})
	u := &uplink{Client: c, repeats: semaphore.NewWeighted(maxRepeats)}
	if k, ok := s.peer.(*link); ok {
		u.memory, u.repeatMemory, u.server = k.replyMemory, k.memory.replies.Open(), k.server
	} else {
		own := budget.New(privateBudget)
		u.memory, u.repeatMemory = own.Open(), own.Open()
	}
	return u, nil
}

// ServeRPC passes the call on, and waits for its reply.
func (g *ToRDMA) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	g.once.Do(g.init)
	x := begin(req, resp, g.Binding, g.log)
	if x == nil {
		return
	}
	defer func(room []byte) { x.shed(room) }(resp.Msg) // a repeat's exchange can replace x
	s := g.sessions.join(peerOf(req), req.RemoteAddr)
	defer g.sessions.leave(s)
	u, err := g.sessions.connect(ctx, s)
	for err != nil && g.cfg.Reconnects == xprt.ReconnectForever && !x.isNull() && pause(ctx, s.ctx) {
		s.waiting.Do(func() { g.log.warn("waiting for the server", req.RemoteAddr, err) })
		u, err = g.sessions.connect(ctx, s)
	}
	if err == nil {
		x.fitCallbacks(u.Conns)
		err = g.prepare(ctx, x, u.memory)
	}
	if err == nil {
		u.server.countWait(x.memory.Waited())
		x, err = g.roundTrip(ctx, x, s, u)
	}
	if err != nil {
		if x.call.AtMostOnce && errors.Is(err, xprt.ErrConnLost) {
			s.hangUp()
		}
		x.fail(ctx, err)
		return
	}
	x.respond(ctx, x.reply.Msg, x.reply.Placed)
}

// prepare makes the exchange's call as its plan says, once the account has room
// for the reply.
func (g *ToRDMA) prepare(ctx context.Context, x *exchange, account *budget.Account) (err error) {
	call, plan := &x.call, &x.plan
	room := x.replyRoom(min(cmp.Or(max(g.MaxReply, 0), defaultMaxReply), g.cfg.MaxMessage))
	if room > int64(g.cfg.MaxMessage) {
		return fmt.Errorf("%w: the call asks for a reply of up to %d bytes, and MaxMessage is %d", xprt.ErrTooLarge, room, g.cfg.MaxMessage)
	}
	need := int64(record.Capacity(plan.MaxReply))
	for i, size := range plan.Sinks {
		size = rpcmsg.Padded(max(size, 0)) // which spares the client a copy
		plan.Sinks[i] = size
		need += int64(record.Capacity(size))
	}
	if err := claim(ctx, account, &x.memory, need); err != nil {
		return err
	}

	call.Msg, call.Payloads, call.MaxReply, call.AtMostOnce = x.req.Msg, x.req.Payloads, plan.MaxReply, x.isSigned()
	for _, size := range plan.Sinks {
		sink := record.Get(size)
		clear(sink.B) // the server can claim to have filled it, and not write
		x.buffers, call.Sinks = append(x.buffers, sink), append(call.Sinks, sink.B)
	}
	// Several items go in a long call, for which they are already in place.
	if len(plan.Items) == 1 && len(call.Payloads) == 0 {
		x.msg, x.payloads, err = cut(x.msg, x.payloads, call.Msg, plan.Items, nil)
		call.Msg, call.Payloads = x.msg, x.payloads
	}
	return err
}

// Dial connects to the server, and returns a connection that speaks
// record-marked RPC, for a client that takes a [net.Conn]. Any number of calls
// may be written, and 128 are in flight at once. The connection buffers about
// 64 MiB of them, so the client must read replies while it writes more than that.
//
// ctx bounds only this call. Closing the connection closes the RDMA one.
func (g *ToRDMA) Dial(ctx context.Context) (net.Conn, error) {
	g.once.Do(g.init)
	k := newLink(g.sessions.ctx, linkConfig{handler: g, maxCalls: defaultMaxCalls, maxMessage: g.cfg.MaxMessage, log: g.log})
	s := g.sessions.join(k, netip.AddrPort{})
	defer g.sessions.leave(s)
	u, err := g.sessions.connect(ctx, s)
	if err != nil {
		k.fail(err)
		return nil, err
	}
	var info verbs.Info
	if conns := u.Conns(); len(conns) > 0 {
		info = conns[0].Verbs
	}
	near, far := net.Pipe()
	go k.run(far, far)
	return &dialled{near, addrs{info.LocalAddr, info.RemoteAddr}}, nil
}

// Close ends the connections to the server and those of their clients, now and
// from now on, and waits as [xprt.Client.Close] does. It is not needed for a
// connection whose client has gone.
func (g *ToRDMA) Close() error {
	g.once.Do(g.init)
	g.sessions.close()
	g.log.queue.Flush()
	return nil
}

// dialled is a pipe with a socket's addresses and errors.
type dialled struct {
	net.Conn
	addrs addrs
}

func (c *dialled) LocalAddr() net.Addr  { return c.addrs.LocalAddr() }
func (c *dialled) RemoteAddr() net.Addr { return c.addrs.RemoteAddr() }

func (c *dialled) Read(p []byte) (int, error)  { return asSocket(c.Conn.Read(p)) }
func (c *dialled) Write(p []byte) (int, error) { return asSocket(c.Conn.Write(p)) }

func asSocket(n int, err error) (int, error) {
	if err == io.ErrClosedPipe {
		err = errClosed
	}
	return n, err
}
