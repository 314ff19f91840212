package stream

import (
	"cmp"
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/internal/reserved"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
	"github.com/xprtrdma/xprtrdma/xprt/internal/tcp"
)

const (
	dialTimeout = 30 * time.Second

	// redialPause keeps the attempts to reach a server that is down from
	// following one another at the speed of the network.
	redialPause = 500 * time.Millisecond
)

// ToTCP is a handler that passes calls on to a record-marked server. Each
// client connection gets a connection of its own to it, at its first call.
// The server sees the clients' XIDs and credentials, but this host's address.
//
// When that connection ends or cannot be made, an RDMA client is disconnected,
// so that it connects and sends its calls again as it would after a restart of
// the server. A client of a [Server] gets SYSTEM_ERR instead, and stays connected,
// unless DisconnectAll is set.
//
// A [Server] or a reply cache in front holds back a client's repeat of a call that
// is still running. If the server has left that call unanswered for 20 s, it is
// written again on the same connection. For a call with RPCSEC_GSS the client is
// disconnected instead, as [ToRDMA] explains.
//
// Only Addr must be set. The fields must not change once a method has been called.
type ToTCP struct {
	// Addr is the server's host and port.
	Addr string

	// Dial connects to Addr, for example from a reserved port. The default is
	// plain TCP, to the first of a name's addresses that has answered. Its context ends after 30 s.
	Dial func(ctx context.Context, addr string) (net.Conn, error)

	// TLS, if set, asks the server for RPC with TLS by NFS's NULL procedure, as
	// [xprt.Config.TLS] does. No call is passed on without it.
	TLS *tls.Config

	// Binding finds the payloads in replies, and checks calls.
	Binding xprt.Binding

	// MaxMessage is the longest record to take from the server. The default is
	// 16 MiB and 64 KiB.
	MaxMessage int

	// DisconnectAll disconnects a client of a [Server] too when its connection to
	// Addr is lost, in place of answering SYSTEM_ERR. It suits clients that connect
	// again by themselves, as Linux's does, and for which SYSTEM_ERR would become
	// an application's I/O error.
	DisconnectAll bool

	// Logger gets the reasons for failures, at a limited rate. The default is
	// to log nothing.
	Logger *slog.Logger

	once   sync.Once
	relay  relay
	dialer reserved.Dialer
}

func (g *ToTCP) init() {
	g.relay = relay{binding: g.Binding, log: newLogger(g.Logger), sessions: newSessions(g.open), disconnectAll: g.DisconnectAll, repeats: true}
}

func (g *ToTCP) open(s *session[*link]) (*link, error) {
	ctx, cancel := context.WithTimeout(s.ctx, dialTimeout)
	defer cancel()
	dial := g.Dial
	if dial == nil {
		dial = g.dialer.Dial
	}
	conn, err := dial(ctx, g.Addr)
	if err != nil {
		return nil, err
	}
	stream := conn
	if g.TLS != nil {
		if stream, err = tcp.StartTLS(ctx, conn, tcp.ClientTLS(g.TLS, g.Addr), nfsproto.ProgramNFS, 3); err != nil {
			return nil, err
		}
	}
	k := newLink(s.ctx, linkConfig{
		handler: s, remote: address.Of(conn.RemoteAddr()), log: g.relay.log,
		maxCalls: defaultMaxCalls, maxMessage: cmp.Or(max(g.MaxMessage, 0), defaultMaxMessage),
	})
	g.relay.sessions.workers.Go(func() {
		k.run(conn, stream)
		g.relay.disconnect(s.peer)
	})
	return k, nil
}

// ServeRPC passes the call on, and waits for its reply.
func (g *ToTCP) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	g.once.Do(g.init)
	g.relay.ServeRPC(ctx, req, resp)
}

// Close ends the connections to the server and those of their clients, now and
// from now on, and gives the Logger a second to take its last records. It is not
// needed for a connection whose client has gone.
func (g *ToTCP) Close() error {
	g.once.Do(g.init)
	g.relay.sessions.close()
	g.relay.log.queue.Flush()
	return nil
}

// A relay passes all the calls of a peer on over one link.
type relay struct {
	binding  xprt.Binding
	log      *logger
	sessions *sessions[*link]

	disconnectAll bool
	repeats       bool // pass repeats on; a lane cannot carry a message twice
}

func (r *relay) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	x := begin(req, resp, r.binding, r.log)
	if x == nil {
		return
	}
	defer x.shed(resp.Msg)
	s := r.sessions.join(peerOf(req), req.RemoteAddr)
	defer r.sessions.leave(s)
	k, err := r.sessions.connect(ctx, s)
	if err != nil {
		x.fail(ctx, err)
		if r.disconnects(s.peer) && !x.isNull() && pause(ctx, s.ctx) {
			r.disconnect(s.peer)
		}
	} else if err := r.call(ctx, x, s, k); err != nil {
		x.fail(ctx, err)
		if !k.alive() {
			r.disconnect(s.peer)
		}
	}
}

// call makes the call of x on k, and answers it.
func (r *relay) call(ctx context.Context, x *exchange, s *session[*link], k *link) error {
	// An RDMA call has already claimed the room that it offers, from its own server.
	if from, ok := s.peer.(*link); ok {
		room := min(x.replyRoom(defaultMaxReply), int64(k.maxMessage))
		if err := claim(ctx, from.replyMemory, &x.memory, int64(record.Capacity(int(room)))); err != nil {
			return err
		}
		from.server.countWait(x.memory.Waited())
	}
	if !r.repeats {
		return x.relay(ctx, k)
	}
	if signal := x.repeats(s.peer); signal != nil {
		signal.Watch(func() {
			if x.isSigned() {
				go s.hangUp()
			} else {
				k.resend(xidOf(x.req.Msg))
			}
		})
		defer signal.Stop()
	}
	return x.relay(ctx, k)
}

// disconnect shows a client that the server's connection is lost. An error reply
// would reach the application, even on a hard mount.
func (r *relay) disconnect(p peer) {
	if r.disconnects(p) {
		_ = p.Close() // it only starts the teardown
	}
}

// disconnects spares clients on TCP by default, since some cannot connect again.
func (r *relay) disconnects(p peer) bool {
	_, onRDMA := p.(*xprt.ServerConn)
	return onRDMA || r.disconnectAll && p != nil
}

// pause waits for redialPause, and reports whether the call and its session lasted.
func pause(call, session context.Context) bool {
	timer := time.NewTimer(redialPause)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-call.Done():
	case <-session.Done():
	}
	return false
}
