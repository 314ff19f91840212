package rsocket

import (
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// Dial connects a stream socket to addr, which is "host:port". ctx bounds only
// this call.
//
// The connection behaves as a [net.TCPConn] does, and its addresses are
// [*net.TCPAddr]. It has the method CloseWrite() error for a half-close. Read
// returns [io.EOF] only if the peer ended the stream; a connection that was
// cut gives another error. Close waits up to five seconds for what was written
// to reach the peer, and returns an error if it may not have.
func Dial(ctx context.Context, p verbs.Provider, addr string) (net.Conn, error) {
	var c *conn
	err := verbs.Dial(ctx, p, addr, streamQP, func(ctx context.Context, qp verbs.QP) (err error) {
		c, err = open(ctx, qp)
		return err
	})
	if err != nil {
		return nil, opError("dial", nil, nil, err)
	}
	return c, nil
}

// open connects qp, on either side, and closes it on failure.
func open(ctx context.Context, qp verbs.QP) (*conn, error) {
	c := &conn{qp: qp}
	c.changed.L = &c.mu
	own, err := c.prepare()
	if err == nil {
		// Control messages take no credit, so librdmacm counts on RNR retries.
		err = qp.Connect(ctx, verbs.ConnParam{PrivateData: own.append(nil), ResponderResources: 1, InitiatorDepth: 1, RNRRetry: 7})
	}
	if err == nil {
		err = c.start()
	}
	if err != nil {
		c.release()
		return nil, err
	}
	return c, nil
}

// prepare sets up the memory and posts the Receives.
func (c *conn) prepare() (own hello, err error) {
	info := c.qp.Info()
	receives := min(info.Caps.RecvDepth, streamQP.RecvDepth)
	c.provider, c.bySend = info.Provider, !info.Caps.Ops.Has(verbs.OpWriteWithImm)
	c.out.slots = min(info.Caps.SendDepth, streamQP.SendDepth) / 2
	if receives < 2*spareReceives || c.out.slots < 1 {
		return own, fmt.Errorf("queues of %d sends and %d Receives are too short", info.Caps.SendDepth, receives)
	}
	const exposed = ringSize + listEntries*targetSize
	if c.memory, err = c.provider.Alloc(exposed + sendBufferSize + c.out.slots*scratchSize + receives*messageSize); err != nil {
		return own, err
	}
	rest := c.memory
	take := func(n int) (b []byte) {
		b, rest = rest[:n:n], rest[n:]
		return b
	}
	c.in.ring, c.out.list = take(ringSize), take(listEntries*targetSize)
	c.out.buf, c.out.scratch, c.inbox = take(sendBufferSize), take(c.out.slots*scratchSize), rest
	c.in.ends = make([]uint64, receives-spareReceives)
	c.in.granted = ringSize / 2

	mr, err := c.qp.AllocMR()
	if err != nil {
		return own, err
	}
	// Mapped before Connect, the key works as soon as the peer learns it.
	if c.in.region, err = mr.Map(c.memory[:exposed], verbs.RemoteWrite); err != nil {
		return own, err
	}
	if c.in.region.Len < exposed {
		return own, fmt.Errorf("a memory region holds %d bytes, and %d are needed", c.in.region.Len, exposed)
	}
	c.onReceive, c.onSent = c.received, c.sent
	c.mu.Lock()
	defer c.mu.Unlock()
	for slot := range receives {
		if err := c.postRecv(slot); err != nil {
			return own, err
		}
	}
	r := c.in.region
	return hello{
		bigEndian: hostBigEndian,
		credits:   uint16(len(c.in.ends)),
		list:      target{r.Addr + ringSize, r.Key, listEntries},
		first:     target{r.Addr, r.Key, ringSize / 2},
	}, nil
}

// start takes in the peer's hello, and the messages that came ahead of it.
func (c *conn) start() error {
	info := c.qp.Info()
	peer, err := parseHello(info.Peer.PrivateData)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.unlock()
	c.local, c.remote = net.TCPAddrFromAddrPort(info.LocalAddr), net.TCPAddrFromAddrPort(info.RemoteAddr)
	c.peer, c.out.limit, c.out.targets[0].target = peer, peer.credits, peer.first
	c.out.next, c.started = 1, true
	for i := range c.early {
		c.receive(&c.early[i])
	}
	c.early = nil
	c.pump()
	return nil
}

const (
	// backlog bounds the connections that Accept has not handed out.
	backlog = 64

	handshakeTimeout = 10 * time.Second
)

type listener struct {
	l     verbs.Listener
	addr  net.Addr
	conns chan *conn

	ctx     context.Context // its cause is Accept's error
	stop    context.CancelCauseFunc
	running sync.WaitGroup
}

// Listen waits for stream sockets on addr, which is "host:port". ctx bounds
// only this call. The connections are like those from [Dial]. Up to 64 wait
// for Accept, and a peer that is not an rsocket is rejected.
func Listen(ctx context.Context, p verbs.Provider, addr string) (net.Listener, error) {
	inner, err := p.Listen(ctx, addr)
	if err != nil {
		return nil, opError("listen", nil, nil, err)
	}
	l := &listener{l: inner, addr: net.TCPAddrFromAddrPort(inner.Info().LocalAddr), conns: make(chan *conn)}
	l.ctx, l.stop = context.WithCancelCause(context.Background())
	l.running.Go(l.run)
	return l, nil
}

func (l *listener) run() {
	waiting := make(chan struct{}, backlog)
	for {
		select {
		case waiting <- struct{}{}:
		case <-l.ctx.Done():
			return
		}
		req, err := l.l.Accept(l.ctx)
		if err != nil {
			l.stop(err)
			return
		}
		l.running.Go(func() {
			l.admit(req)
			<-waiting
		})
	}
}

// admit opens a connection and holds it for Accept. As with TCP, a handshake
// that fails is the peer's to report.
func (l *listener) admit(req verbs.ConnRequest) {
	if _, err := parseHello(req.Info().Peer.PrivateData); err != nil {
		req.Reject()
		return
	}
	qp, err := req.Open(streamQP)
	if err != nil {
		return
	}
	ctx, cancel := context.WithTimeout(l.ctx, handshakeTimeout)
	defer cancel()
	c, err := open(ctx, qp)
	if err != nil {
		return
	}
	select {
	case l.conns <- c:
	case <-l.ctx.Done():
		c.release()
	}
}

func (l *listener) Accept() (net.Conn, error) {
	select {
	case c := <-l.conns:
		return c, nil
	case <-l.ctx.Done():
		return nil, opError("accept", nil, l.addr, context.Cause(l.ctx))
	}
}

func (l *listener) Addr() net.Addr { return l.addr }

func (l *listener) Close() error {
	l.stop(net.ErrClosed)
	err := l.l.Close()
	l.running.Wait()
	return opError("close", nil, l.addr, err)
}
