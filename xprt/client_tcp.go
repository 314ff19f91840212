package xprt

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/internal/packetio"
	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/internal/reserved"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/tlsconf"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt/internal/contain"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/tcp"
)

// maxTCPCallbacks is the most backchannel calls that run for one connection.
const maxTCPCallbacks = 64

var (
	errNotRPC       = fmt.Errorf("%w: it is not an RPC message; is that the port of an ONC RPC server on TCP?", ErrBadReply)
	errServerHungUp = errors.New("the server closed the connection")
)

// isRefusal reports whether a connection has ended for a reason that the next would meet too.
func isRefusal(cause error) bool {
	op, _ := errors.AsType[*net.OpError](cause)
	return errors.Is(cause, errNotRPC) || op != nil && op.Op == "remote error" // which is a TLS alert
}

// A TCPClient is a [Client] from [DialTCP].
type TCPClient = Client

// DialTCP connects to addr, a host and a port, for calls with record marking (RFC 5531,
// section 11). ctx bounds only this call, which does not retry.
//
// dial makes each connection, which may be any stream. It may be nil, for plain TCP
// that connects again from the port of a lost connection, where the server's reply
// cache knows the calls that are sent again. cfg may be nil too. Its InlineSize,
// CancelGrace and NoRemoteInvalidation do not apply, and KeepAlive sets TCP's own
// probes, which the system sends only while it has no data to deliver.
//
// Sinks are never written to directly: [Reply.Payload] copies the data there. A reply
// may be longer than [Call.MaxReply], up to [Config.MaxMessage].
func DialTCP(ctx context.Context, dial func(ctx context.Context, addr string) (net.Conn, error), addr string, cfg *Config) (*Client, error) {
	if dial == nil {
		dial = new(reserved.Dialer).Dial
	}
	return newClient(ctx, addr, cfg, observe.TCPClient, func(ctx context.Context, c *Client) (*clientConn, error) {
		conn, err := dial(ctx, addr)
		if err != nil {
			return nil, err
		}
		return openTCP(ctx, c, conn)
	})
}

// A tcpWire carries a connection's calls as records on a stream.
type tcpWire struct {
	cc     *clientConn
	conn   net.Conn
	local  netip.AddrPort
	tls    *tls.ConnectionState
	socket *tcp.Socket
	out    tcp.Outbox

	failed    chan struct{} // is closed by fail
	reader    sync.WaitGroup
	cause     error // why it failed
	unflushed bool
}

func openTCP(ctx context.Context, c *Client, conn net.Conn) (_ *clientConn, err error) {
	cfg, stream := &c.cfg, conn
	if probed, ok := conn.(interface {
		SetKeepAliveConfig(net.KeepAliveConfig) error
	}); ok {
		// Some systems lack some of these options, and the connection works without them.
		_ = probed.SetKeepAliveConfig(net.KeepAliveConfig{Enable: cfg.KeepAlive > 0, Idle: cfg.KeepAlive, Interval: cfg.KeepAlive, Count: 2})
	}
	if cfg.TLS != nil {
		if stream, err = tcp.StartTLS(ctx, conn, tcp.ClientTLS(cfg.TLS, c.addr), cfg.TLSProgram, cfg.TLSVersion); err != nil {
			return nil, err
		}
	}
	cc := c.newConn()
	w := &tcpWire{cc: cc, conn: conn, local: address.Of(conn.LocalAddr()), failed: make(chan struct{})}
	w.tls, w.socket = tcp.StateOf(stream), tcp.NewSocket(stream)
	w.out.Start(w.socket, w.lockAndFail)
	cc.wire, cc.onStream = w, true
	cc.port, cc.remote = w.local.Port(), address.Of(conn.RemoteAddr())
	cc.credits, cc.maxCredits = cfg.Credits, cfg.Credits
	cc.trace = cc.observer.OpenTCP(conn, &cc.mu)
	return cc, nil
}

func (w *tcpWire) start() {
	w.cc.opened(slog.String("provider", "tcp"))
	w.reader.Go(w.read)
}

func (w *tcpWire) hasRoom() bool    { return true }
func (w *tcpWire) backlogged() bool { return w.out.Crowded() }

func (w *tcpWire) flush(more bool) { w.out.Flush(more) }

func (w *tcpWire) takeFlush() (was bool) {
	was, w.unflushed = w.unflushed, false
	return was
}

// send copies a short call to the outbox, and lends it a long one or one of a crowd. A repeat is copied
// too, because a lent call that is cancelled unwritten is taken to be unknown to the server.
func (w *tcpWire) send(r *rpc) {
	cc, call := w.cc, r.call
	if call.BeforeSend != nil && !cc.prepare(r, (*rpc).sign) {
		return
	}
	if r.resend.Sends() > 0 {
		tcp.Copy(&w.out, call.Msg, call.Payloads, r.size.Call)
	} else if !tcp.TryCopy(&w.out, call.Msg, call.Payloads, r.size.Call) {
		m := &r.keep().outgoing
		tcp.Set(m, call.Msg, call.Payloads)
		r.lent = w.out.Lend(m)
		cc.unlocked++
	}
	w.unflushed = true
	r.port, r.sentAt = cc.port, time.Now()
	r.note.Sending(cc.trace, 0)
	cc.noteSent(r)
}

// written runs when the outbox has let go of a call that it was lent. No lock is held.
func (r *rpc) written() {
	cc := r.conn
	cc.Lock()
	r.lent = false
	cc.relock()
	if r.state == revoking && !r.kept.outgoing.Started() {
		r.answered = true // The server will never hear of it.
	}
	if r.state == unmapping || r.state == revoking {
		r.reclaimed()
	}
	var work clientWork
	if cc.mu.UnlockTakingWork(&work); !work.isEmpty() {
		cc.client.runOffCaller(&work) // This goroutine may be in Start.
	}
}

// unmap is revoke, since only a server that has not read all of a call could leave its
// buffers with the outbox for long after the reply.
func (w *tcpWire) unmap(r *rpc) { w.revoke(r) }

func (w *tcpWire) revoke(r *rpc) { w.out.Recall(&r.kept.outgoing) }

func (w *tcpWire) needsGrace(*rpc) bool { return false }

// read delivers what the server sends, until the connection ends.
func (w *tcpWire) read() {
	cause := contain.ErrGoexit // if a callback ends this goroutine
	defer func() { w.lockAndFail(cause) }()
	records := record.NewReader(tcp.Reader{Source: w.socket, Outbox: &w.out}, w.cc.client.cfg.MaxMessage)
	for {
		msg, err := records.Next()
		switch {
		case errors.Is(err, record.ErrTooLarge):
			cause = w.refuse(records)
		case err == io.EOF:
			cause = errServerHungUp
		case err != nil:
			cause = tlsconf.Explain(err)
		case len(msg.B) < 8 || word(msg.B[4:]) > rpcmsg.TypeReply:
			cause = errNotRPC
		case word(msg.B[4:]) == rpcmsg.TypeCall:
			w.takeCallback(msg.B)
			continue
		default:
			w.deliver(word(msg.B), msg, nil)
			continue
		}
		return
	}
}

// deliver ends the call with that XID with its reply, or else with err. It reports
// whether there is such a call.
func (w *tcpWire) deliver(xid uint32, msg *record.Buffer, err error) bool {
	cc := w.cc
	cc.Lock()
	r := cc.awaiting(xid)
	switch {
	case r == nil:
		cc.counters.N[observe.Strays]++
		msg.Release()
	case !cc.countReply(r):
		msg.Release()
	case err != nil:
		r.err = err
		cc.finish(r)
	default:
		reply := newReply()
		reply.Msg, reply.record = msg.B, msg
		for _, sink := range r.call.Sinks {
			reply.Placed = append(reply.Placed, sink[:0:len(sink)])
		}
		r.reply = reply
		cc.finish(r)
	}
	cc.UnlockAndRun()
	return r != nil
}

// refuse fails the call whose reply is over the limit, since it would get the same
// reply again. It returns the cause with which the connection ends.
func (w *tcpWire) refuse(records *record.Reader) error {
	cause := fmt.Errorf("a reply is longer than MaxMessage, %d bytes", w.cc.client.cfg.MaxMessage)
	if xid, ok := records.RefusedXID(); !ok || !w.deliver(xid, nil, fmt.Errorf("%w: %w", ErrTooLarge, cause)) {
		return errNotRPC
	}
	return cause
}

// takeCallback takes in a call from the server. One that finds no room is dropped,
// because the reader must not wait.
func (w *tcpWire) takeCallback(msg []byte) {
	cc := w.cc
	cc.mu.Lock()
	defer cc.mu.UnlockWithNoWork()
	if cc.backCalls == maxTCPCallbacks {
		cc.counters.N[observe.Strays]++
		return
	}
	cc.backCalls++
	go cc.serveCallback(&Request{Msg: msg, MaxReply: cc.client.cfg.MaxMessage, LocalAddr: w.local, RemoteAddr: cc.remote, TLS: w.tls})
}

// answerCallback waits until the reply has been written, so that a server which does not
// read cannot make replies pile up.
func (w *tcpWire) answerCallback(_ *observe.Record, resp *Response, size int64) (err error) {
	cc := w.cc
	if limit := cc.client.cfg.MaxMessage; size > int64(limit) {
		err = fmt.Errorf("%w: the reply has %d bytes, and MaxMessage is %d", ErrTooLarge, size, limit)
		resp.Msg, resp.Payloads = rpcmsg.AppendAccepted(nil, word(resp.Msg), rpcmsg.SystemErr), nil
	}
	written := make(chan struct{})
	m := &tcp.Message{Sent: func() { close(written) }}
	if tcp.Set(m, resp.Msg, resp.Payloads); w.out.Lend(m) {
		w.out.Flush(false)
		<-written
	}
	cc.mu.Lock()
	defer cc.mu.UnlockWithNoWork()
	cc.backCalls--
	return err
}

func (w *tcpWire) lockAndFail(cause error) {
	w.cc.mu.Lock()
	defer w.cc.mu.UnlockWithNoWork()
	w.fail(cause)
}

func (w *tcpWire) fail(cause error) {
	if w.cause == nil {
		w.cause, w.cc.state = cause, failed
		w.out.Close()
		close(w.failed)
	}
}

// supervise only gives back idle memory, since it is the system that probes.
func (w *tcpWire) supervise(time.Duration) {
	ticker := time.NewTicker(defaultKeepAlive)
	defer ticker.Stop()
	for {
		select {
		case <-w.failed:
			return
		case <-ticker.C:
			w.cc.mu.Lock()
			w.cc.trim()
			w.cc.mu.UnlockWithNoWork()
		}
	}
}

func (w *tcpWire) close() error {
	w.cc.mu.Lock()
	w.cc.trace.ReadNetwork() // while the system can still tell
	w.cc.mu.UnlockWithNoWork()
	_ = w.conn.Close() // the cause below is the error that matters
	w.reader.Wait()
	return w.cause
}

func (w *tcpWire) release(cause error) {
	// Servers close idle connections.
	w.cc.closedFor(cause, cause == errServerHungUp && w.cc.calls.Len() == 0)
}

func (w *tcpWire) closePools() {}

func (w *tcpWire) connInfo(credits int) ConnInfo {
	stats, _ := packetio.ReadTCPStats(w.conn) // They stay zero where the system cannot tell.
	info := verbs.Info{LocalAddr: w.local, RemoteAddr: w.cc.remote, TLS: w.tls, Retransmits: stats.Retransmits, RoundTrip: stats.RoundTrip, OutOfOrder: stats.OutOfOrder}
	return ConnInfo{Verbs: info, Credits: credits}
}

func (w *tcpWire) addTo(*observe.Counters) {}
