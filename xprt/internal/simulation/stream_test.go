package simulation

import (
	"bytes"
	"context"
	"encoding/binary"
	"net"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// A streamEnd is someone else's end of a TCP connection, which both makes and
// answers calls.
type streamEnd struct {
	net.Conn
	ctx     context.Context // ends with the connection
	repeats bool            // it sends a call again every repeatEvery

	mu      sync.Mutex
	waiting map[uint32]chan []byte
}

func frame(msg []byte) []byte {
	mark := record.Mark(len(msg))
	return append(mark[:], msg...)
}

// newStreamEnd starts reading conn, which must be from pipe, whose writes are
// atomic. serve returns a call's reply, or nil to drop it.
func newStreamEnd(conn net.Conn, goroutines *sync.WaitGroup, serve func(*streamEnd, []byte) []byte) *streamEnd {
	ctx, cancel := context.WithCancel(context.Background())
	e := &streamEnd{Conn: conn, ctx: ctx, waiting: map[uint32]chan []byte{}}
	goroutines.Go(func() {
		defer cancel()
		defer conn.Close()
		for in := record.NewReader(conn, maxMessage); ; {
			b, err := in.Next()
			if err != nil {
				return
			}
			msg := bytes.Clone(b.B)
			b.Release()
			xid := binary.BigEndian.Uint32(msg)
			if rpcmsg.Is(msg, xid, rpcmsg.TypeReply) {
				e.deliver(xid, msg)
				continue
			}
			goroutines.Go(func() {
				if reply := serve(e, msg); reply != nil {
					_, _ = conn.Write(frame(reply)) // The reader sees a failure too.
				}
			})
		}
	})
	return e
}

// newRepeater returns a TCP client that takes callbacks, and repeats its calls.
func newRepeater(conn net.Conn, goroutines *sync.WaitGroup) *streamEnd {
	e := newStreamEnd(conn, goroutines, func(e *streamEnd, call []byte) []byte {
		var resp xprt.Response
		new(testprog.Handler).ServeRPC(e.ctx, &xprt.Request{Msg: call, MaxReply: maxMessage}, &resp)
		return rpcmsg.AppendWhole(nil, resp.Msg, resp.Payloads)
	})
	e.repeats = true
	return e
}

func (e *streamEnd) deliver(xid uint32, reply []byte) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if ch := e.waiting[xid]; ch != nil {
		ch <- reply
		delete(e.waiting, xid)
	}
}

// RoundTrip implements caller.
func (e *streamEnd) RoundTrip(ctx context.Context, call *xprt.Call) (*xprt.Reply, error) {
	replied := make(chan []byte, 1)
	e.mu.Lock()
	e.waiting[binary.BigEndian.Uint32(call.Msg)] = replied
	e.mu.Unlock()
	framed := frame(rpcmsg.AppendWhole(nil, call.Msg, call.Payloads))
	for {
		// The write may wait for the peer's memory. If it fails, so does the reader.
		go func() { _, _ = e.Write(framed) }()
		var again <-chan time.Time
		if e.repeats {
			again = time.After(repeatEvery)
		}
		select {
		case msg := <-replied:
			reply := &xprt.Reply{Msg: msg}
			for _, sink := range call.Sinks {
				reply.Placed = append(reply.Placed, sink[:0])
			}
			return reply, nil
		case <-again:
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-e.ctx.Done():
			return nil, net.ErrClosed
		}
	}
}

// A pipeEnd is an end of a net.Pipe whose writers queue on a channel. On the
// pipe's own mutex they would keep the simulated clock from advancing.
type pipeEnd struct {
	net.Conn
	writing chan struct{}
}

func pipe() (net.Conn, net.Conn) {
	a, b := net.Pipe()
	return pipeEnd{a, make(chan struct{}, 1)}, pipeEnd{b, make(chan struct{}, 1)}
}

func (p pipeEnd) Write(b []byte) (int, error) {
	p.writing <- struct{}{}
	defer func() { <-p.writing }()
	return p.Conn.Write(b)
}

// A pipeListener is a net.Listener whose connections are pipes.
type pipeListener struct {
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
	wrap   func(net.Conn) net.Conn // if set, is given each connection that is accepted
}

func newPipeListener() *pipeListener {
	return &pipeListener{conns: make(chan net.Conn), closed: make(chan struct{})}
}

func (l *pipeListener) dial() net.Conn {
	near, far := pipe()
	select {
	case l.conns <- far:
	case <-l.closed:
		far.Close()
	}
	return near
}

func (l *pipeListener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		if l.wrap != nil {
			conn = l.wrap(conn)
		}
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *pipeListener) Close() error {
	l.once.Do(func() { close(l.closed) })
	return nil
}

func (l *pipeListener) Addr() net.Addr { return &net.TCPAddr{} }
