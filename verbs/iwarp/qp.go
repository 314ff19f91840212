package iwarp

import (
	"io"
	"net"
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/internal/packetio"
	"github.com/xprtrdma/xprtrdma/internal/sock"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
)

const ops verbs.OpSet = 1<<verbs.OpSend | 1<<verbs.OpSendWithInv | 1<<verbs.OpWrite |
	1<<verbs.OpRead | 1<<verbs.OpReadWithInv | 1<<verbs.OpRegMR | 1<<verbs.OpLocalInv

// A qp is a queue pair on one stream. Mu guards what can change.
type qp struct {
	soft.QP
	cfg    *Config
	conn   net.Conn // Connect may replace it; see redial
	stream net.Conn // conn, or TLS on it; for the handshake

	// These do the I/O of an open connection.
	in  input
	out output
	tcp sock.Segmenter // out, if it can choose where segments start

	serverName string // for TLS, on the active side
	provider   *Provider
	dialed     time.Time // when conn was made

	request *mpaFrame // on the passive side, until it is answered
	crc     bool      // fixed once connected

	// attended says that Connect or the reader runs, and will call hangUp.
	attended bool

	// opening runs until the peer's first FPDU. It calls nudgeAfter's function on the
	// initiator, and release on the responder.
	opening *time.Timer

	// violation is what the queue pair failed with, if the peer is to hear of it.
	violation *violation

	tx sender
	rx receiver
}

func (p *Provider) newQP(conn, stream net.Conn, cfg verbs.QPConfig, request *mpaFrame) *qp {
	q := &qp{cfg: &p.cfg, provider: p, request: request}
	q.Init(p, q, cfg, ops)
	q.Attr.Caps.MaxBundle = soft.MaxSGE
	q.tx.quiet.L = &q.Mu
	q.use(conn, stream)
	if request != nil {
		q.Attr.Peer, q.Attr.TLS = request.param(), tlsState(stream)
	}
	return q
}

func (q *qp) use(conn, stream net.Conn) {
	q.conn, q.stream, q.dialed = conn, stream, time.Now()
	q.Attr.LocalAddr, q.Attr.RemoteAddr = address.Of(conn.LocalAddr()), address.Of(conn.RemoteAddr())
}

// An output takes the FPDUs. Its methods are as in sock.Socket.
type output interface {
	TryWrite(pieces [][]byte) (int, error)
	io.Writer
}

// openIO takes the stream over from the handshake.
func (q *qp) openIO() {
	if shared, ok := q.stream.(sock.Shared); ok {
		q.in, q.out, q.rx.shared = shared, shared, true
		return
	}
	s := q.provider.newSocket(q.stream, q.cfg.NoPolling)
	q.in, q.out = &staging{from: s}, s
	q.tcp, _ = s.(sock.Segmenter)
}

// Info implements verbs.QP.
func (q *qp) Info() verbs.Info {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	q.readStats()
	return q.Attr
}

// readStats copies TCP's counters. Once the socket is closed, the last ones stand.
func (q *qp) readStats() {
	if stats, ok := packetio.ReadTCPStats(q.conn); ok {
		q.Attr.Retransmits, q.Attr.OutOfOrder = stats.Retransmits, stats.OutOfOrder
		q.Attr.RoundTrip = stats.RoundTrip
	}
}

// Close implements verbs.QP. The socket may outlive it; see linger.
func (q *qp) Close() error {
	q.Drain()
	return nil
}

// Abort implements soft.Wire.
func (q *qp) Abort(error) {
	_ = q.conn.SetDeadline(time.Unix(1, 0)) // wakes the reader and the flusher
	if q.opening != nil {
		q.opening.Stop()
	}
	q.readStats()
	clear(q.tx.pending)
	if !q.attended {
		go q.hangUp()
	}
}

// hangUp tells the peer why the queue pair has failed, where the protocol has a
// way to, and closes the socket. It runs once, without Mu.
func (q *qp) hangUp() {
	q.Mu.Lock()
	for q.tx.busy {
		q.tx.quiet.Wait()
	}
	var farewell []byte
	if v := q.violation; v != nil {
		farewell = v.appendTerminate(q.tx.unsent(), q.crc)
	} else if q.request != nil {
		farewell = q.request.rejection()
	}
	q.tx.stalled = nil
	q.Mu.Unlock()

	switch {
	case q.out != nil:
		linger(q.conn, q.out, farewell)
	case farewell != nil:
		linger(q.conn, q.stream, farewell)
	}
	q.conn.Close()
}

const (
	lingerTime   = 5 * time.Second
	maxLingering = 4096
)

var lingering atomic.Int32

// linger sends farewell by out and then a FIN, and discards input until the peer closes too.
// Closing a socket that still receives would reset the connection, and discard
// what completed requests have left in the send buffer.
func linger(conn net.Conn, out io.Writer, farewell []byte) {
	defer lingering.Add(-1)
	if lingering.Add(1) > maxLingering || conn.SetDeadline(time.Now().Add(lingerTime)) != nil {
		return
	}
	if len(farewell) > 0 {
		// A peer that is stuck in a write may read only once that is over.
		written := make(chan struct{})
		defer func() { <-written }()
		go func() {
			defer close(written)
			_, _ = out.Write(farewell)
			closeWrite(conn)
		}()
	} else {
		closeWrite(conn)
	}
	_, _ = io.Copy(io.Discard, conn)
}

func closeWrite(conn net.Conn) {
	if c, ok := conn.(interface{ CloseWrite() error }); ok {
		_ = c.CloseWrite()
	}
}
