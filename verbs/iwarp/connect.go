package iwarp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/bits"
	"os"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/tlsconf"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
)

// terms are what a handshake settles.
type terms struct {
	peer      *mpaFrame
	initiator bool
	crc       bool
	rtr       rtrSet // one kind, or none outside peer-to-peer mode
	ird, ord  int
}

// Connect implements verbs.QP.
func (q *qp) Connect(ctx context.Context, param verbs.ConnParam) error {
	request, err := q.beginHandshake(ctx, param)
	if err != nil {
		return err
	}
	stop := context.AfterFunc(ctx, func() {
		q.Mu.Lock()
		err := q.connectError(fmt.Errorf("%w while waiting for an MPA reply; %s", ctx.Err(), silenceHint))
		q.Mu.Unlock()
		q.Disconnect(err)
	})
	var t terms
	if request == nil {
		t, err = q.initiate(ctx, param)
	} else {
		t, err = q.respond(request, param)
	}
	if !stop() {
		<-q.Done()
	}

	q.Mu.Lock()
	defer q.Mu.Unlock()
	if err != nil && q.Failure() == nil {
		q.violation, _ = errors.AsType[*violation](err)
		q.crc = t.crc
		q.Fail(q.connectError(err))
	}
	if err := q.Failure(); err != nil {
		go q.hangUp()
		return err
	}
	q.establish(t)
	return nil
}

const (
	portHint    = "is that an iWARP port? (NFS has RDMA on 20049, and plain TCP on 2049)"
	silenceHint = portHint + " If so, the server is overloaded or out of file descriptors"
)

func (q *qp) connectError(err error) error {
	return &verbs.OpError{Provider: q.provider.Name(), Op: "connect", Addr: q.Attr.RemoteAddr.String(), Err: err}
}

// beginHandshake claims the socket. On the passive side it returns the request.
func (q *qp) beginHandshake(ctx context.Context, param verbs.ConnParam) (*mpaFrame, error) {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	switch limit := maxPrivateData - enhancedLen; {
	case q.attended:
		if q.Failure() == nil {
			return nil, fmt.Errorf("%w: Connect was called twice", verbs.ErrInvalidRequest)
		}
	case ctx.Err() != nil:
		q.Fail(q.connectError(ctx.Err()))
	case len(param.PrivateData) > limit:
		q.Fail(q.connectError(fmt.Errorf("%w: %d bytes of private data, and the limit is %d", verbs.ErrInvalidRequest, len(param.PrivateData), limit)))
	}
	if err := q.Failure(); err != nil {
		return nil, err
	}
	_ = q.conn.SetDeadline(time.Now().Add(q.cfg.HandshakeTimeout))
	request := q.request
	q.attended, q.request = true, nil
	return request, nil
}

func depth(n int) int { return min(max(n, 0), soft.MaxReadDepth) }

func (q *qp) initiate(ctx context.Context, param verbs.ConnParam) (terms, error) {
	t := terms{initiator: true, ird: depth(param.ResponderResources), ord: depth(param.InitiatorDepth)}
	request := mpaFrame{
		revision: q.cfg.Revision, crc: q.cfg.CRC, enhanced: q.cfg.Revision == 2,
		peerToPeer: true, rtr: rtrWrite | bit(t.ord > 0, rtrRead), ird: t.ird, ord: t.ord,
		private: param.PrivateData,
	}
	var err error
	t.peer, err = q.exchange(ctx, &request)
	switch reply := t.peer; {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return t, fmt.Errorf("no MPA reply in %v (%w); %s", q.cfg.HandshakeTimeout, os.ErrDeadlineExceeded, silenceHint)
	case hungUp(err) && q.cfg.TLS != nil:
		return t, fmt.Errorf("%w during the handshake; it may not use TLS, and nothing is sent without", verbs.ErrDisconnected)
	case err != nil && q.cfg.TLS != nil:
		return t, tlsconf.Explain(err)
	case hungUp(err):
		return t, fmt.Errorf("%w without an MPA reply; %s", verbs.ErrDisconnected, portHint)
	case err != nil:
		return t, bare(err)
	case reply.rejected && string(reply.private) == needsTLS:
		return t, errNeedsTLS
	case reply.rejected && !request.enhanced:
		return t, fmt.Errorf("%w, which may need MPA revision 2", verbs.ErrRejected)
	case reply.rejected:
		return t, verbs.ErrRejected
	}
	return t, t.takeReply(&request)
}

// exchange sends the request and returns the reply.
//
// A listener that is short of room hangs up on connections that have been silent
// for long. If this side was that slow between Resolve and Connect, as it is when
// it dials thousands at once, it dials again.
func (q *qp) exchange(ctx context.Context, request *mpaFrame) (reply *mpaFrame, err error) {
	deadline := time.Now().Add(q.cfg.HandshakeTimeout)
	for {
		err = nil
		silent := time.Since(q.dialed)
		if q.cfg.TLS != nil {
			q.stream, err = dialTLS(q.conn, q.cfg.TLS, q.serverName)
		}
		if err == nil {
			_, err = q.stream.Write(request.append(nil, requestKey))
		}
		if q.cfg.TLS == nil { // The request is the first that the listener hears.
			silent = time.Since(q.dialed)
		}
		slow := silent >= minEvictionAge/2 // the listener's clock may have started first
		if err == nil {
			reply, err = readMPA(q.stream, replyKey)
		}
		if !slow || !hungUp(err) || !q.redial(ctx, deadline) {
			return reply, err
		}
	}
}

// redial replaces the TCP connection before the handshake, and reports whether it could.
func (q *qp) redial(ctx context.Context, deadline time.Time) bool {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	go func() {
		select {
		case <-q.Done():
			cancel()
		case <-ctx.Done():
		}
	}()
	conn, err := q.provider.dial(ctx, q.conn.RemoteAddr().String())
	if err != nil {
		return false
	}
	q.Mu.Lock()
	defer q.Mu.Unlock()
	if q.Failure() != nil {
		conn.Close()
		return false
	}
	q.conn.Close()
	q.use(conn, conn)
	_ = conn.SetDeadline(deadline)
	return true
}

func hungUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, errConnReset) || errors.Is(err, errBrokenPipe)
}

// takeReply settles the Read depths and the ready-to-receive message from the
// responder's frame (RFC 6581, sections 9.1 and 9.2).
func (t *terms) takeReply(request *mpaFrame) error {
	reply := t.peer
	t.crc = request.crc || reply.crc
	if err := reply.supported(); err != nil || !reply.enhanced {
		return err
	}
	t.ord = min(t.ord, reply.ird)
	if reply.ord != depthMask {
		if reply.ord > soft.MaxReadDepth {
			return &violation{code: termIRD, detail: fmt.Sprintf("the peer wants %d Reads at once, and the limit is %d", reply.ord, soft.MaxReadDepth)}
		}
		t.ird = max(t.ird, reply.ord)
	}
	if reply.peerToPeer {
		if t.rtr = (reply.rtr & request.rtr).preferred(); t.rtr == 0 {
			return &violation{code: termRTR, detail: "the peer's MPA reply"}
		}
	}
	return nil
}

func (q *qp) respond(request *mpaFrame, param verbs.ConnParam) (terms, error) {
	t := terms{peer: request, crc: q.cfg.CRC || request.crc, ird: depth(param.ResponderResources), ord: depth(param.InitiatorDepth)}
	if request.enhanced {
		t.ird, t.ord = min(t.ird, request.ord), min(t.ord, request.ird)
	}
	if request.peerToPeer {
		t.rtr = max(request.rtr.preferred(), rtrWrite)
	}
	if t.rtr == rtrRead {
		t.ird = max(t.ird, 1)
	}
	reply := mpaFrame{
		revision: request.revision, crc: t.crc, enhanced: request.enhanced,
		peerToPeer: request.peerToPeer, rtr: t.rtr, ird: t.ird, ord: t.ord,
		private: param.PrivateData,
	}
	_, err := q.stream.Write(reply.append(nil, replyKey))
	if hungUp(err) {
		return t, verbs.ErrDisconnected
	}
	return t, bare(err)
}

// param returns what the peer stated in f. A peer that states no Read depths is
// taken to manage one Read each way.
func (f *mpaFrame) param() verbs.ConnParam {
	stated := func(n int) int {
		if !f.enhanced || n == depthMask {
			return 1
		}
		return n
	}
	return verbs.ConnParam{PrivateData: f.private, ResponderResources: stated(f.ird), InitiatorDepth: stated(f.ord)}
}

// establish opens the connection for FPDUs. It may drop Mu.
func (q *qp) establish(t terms) {
	_ = q.conn.SetDeadline(time.Time{})
	q.openIO()
	q.crc, q.Attr.Peer, q.Attr.TLS = t.crc, t.peer.param(), tlsState(q.stream)
	q.tx.segmentSize = cmp.Or(q.cfg.SegmentSize, maxSegment)
	q.tx.fit = q.cfg.SegmentSize == 0 && q.cfg.plainTCP()
	q.tx.owesGreeting = !t.initiator
	switch {
	case !t.peer.enhanced:
		q.rx.ird = soft.MaxReadDepth // the peer was told no limit
	case t.ird > 0:
		q.rx.ird = 1 << bits.Len(uint(t.ird-1)) // siw rounds its depth up to a power of two
	}
	q.tx.ord, q.tx.budget = t.ord, maxBatch
	q.tx.pending = make([]pendingRead, max(t.ord, 1))
	q.SetReady(t.ord)
	go q.readLoop()

	if t.initiator {
		q.tx.opener = max(t.rtr, rtrWrite)
		q.nudgeAfter(firstNudge)
		q.Wake()
		q.Kick()
		return
	}
	q.tx.held, q.rx.rtrSend = true, t.rtr == rtrSend
	if t.rtr == 0 {
		q.opening = time.AfterFunc(maxHold, q.release)
	}
}

const (
	firstNudge = 10 * time.Millisecond
	lastNudge  = 3 * time.Second
	maxHold    = time.Second
)

// nudgeAfter sends a few empty Writes, further and further apart, until the peer
// is heard. siw overlooks what arrives just after its MPA reply, until more does.
func (q *qp) nudgeAfter(d time.Duration) {
	q.opening = time.AfterFunc(d, func() {
		q.Mu.Lock()
		defer q.Mu.Unlock()
		if q.rx.heard || q.Failure() != nil {
			return
		}
		if 4*d <= lastNudge {
			q.nudgeAfter(4 * d)
		}
		q.tx.opener = max(q.tx.opener, rtrWrite)
		q.Wake()
		q.Kick()
	})
}

// release lets a responder send although the initiator has not. One that did not
// ask for peer-to-peer mode, as siw does not, may be waiting to be spoken to.
func (q *qp) release() {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	q.tx.held = false
	q.Wake()
	q.Kick()
}

// opened notes the peer's first FPDU.
func (q *qp) opened() {
	q.rx.heard, q.tx.held = true, false
	if q.opening != nil {
		q.opening.Stop()
	}
	q.Wake()
}
