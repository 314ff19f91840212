package xprt

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net"
	"net/netip"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/serve"
)

// A Handler answers calls. Calls run concurrently, up to each connection's
// credits.
//
// ServeRPC fills in resp and returns. It must not keep req or resp; under the
// race detector they are never reused, so that it reports a handler that does.
// If it panics, ends its goroutine or leaves resp.Msg empty, the caller gets
// SYSTEM_ERR. The context is cancelled when the connection ends, and carries
// the call's span if the call is traced.
type Handler interface {
	ServeRPC(ctx context.Context, req *Request, resp *Response)
}

// A HandlerFunc is a function as a Handler.
type HandlerFunc func(ctx context.Context, req *Request, resp *Response)

// ServeRPC calls f.
func (f HandlerFunc) ServeRPC(ctx context.Context, req *Request, resp *Response) { f(ctx, req, resp) }

// An InlineHandler is a Handler some of whose procedures never block. The
// server runs those on the goroutine that reads the connection, which saves a
// switch of goroutines. One that does block stalls its connection, and on
// RoCE every connection of that address.
type InlineHandler interface {
	Handler

	// Inline reports whether the procedure is quick and never blocks. A panic
	// is logged, and counts as false.
	Inline(program, version, procedure uint32) bool
}

// A Request is an encoded RPC call. Its buffers stay valid until the reply has
// left, so a Response may refer to them.
type Request struct {
	// Msg is the call from its XID on, without its payloads. It starts with the
	// XID and the type CALL; the rest of the RPC header is not yet checked.
	Msg []byte

	// Payloads are the Read chunks. An item that the client sent inline is in
	// Msg, so a handler must take both forms, as [Request.Payload] does.
	Payloads []Payload

	// WriteChunks has the size of each Write chunk on offer.
	WriteChunks []int

	// MaxReply is the room for the reply, without what goes to Write chunks.
	MaxReply int

	// RemoteAddr is the caller's address, and LocalAddr the one that it called.
	RemoteAddr, LocalAddr netip.AddrPort

	// Conn is the call's connection, or nil if it did not come to a Server.
	Conn *ServerConn

	// TLS describes the session that the call came in, or is nil if it came in
	// plain text.
	TLS *tls.ConnectionState

	// Origin is what the reply cache and the gateways need to know of the call's
	// connection. A handler that passes on a Request of its own making copies it.
	Origin Origin
}

// An Origin ties a call to its connection. Its contents are this module's own.
type Origin = serve.Origin

// A Response is an encoded RPC reply. Its zero value works, so one handler can
// call another; it must then see to it that that response's Done is called.
type Response struct {
	// Msg is the reply from its XID on, without its payloads. It starts empty,
	// with room that append can use. Or set it to a buffer of your own, which
	// is then in use until Done.
	Msg []byte

	// Payloads pair in order with the Write chunks on offer, and move without a
	// copy. One that has no chunk goes in the message. List every eligible
	// item, empty ones too. The buffers are in use until Done. If the reply
	// does not fit the room offered, the caller gets ERR_CHUNK.
	Payloads []Payload

	// Done, if set, is called exactly once when the transport has finished with
	// the buffers, whether or not the reply left. It must not block.
	Done func()

	// Memory is where Alloc and Fill get their buffers. A server sets it, and a
	// handler that gives another a Response of its own copies it. If it is nil,
	// they use make, and know of no limit: check [Request.MaxReply] first.
	Memory ReplyMemory
}

// A ReplyMemory hands out the buffers of one reply, within its server's memory
// budget, and takes them back once the reply has left.
type ReplyMemory interface {
	// Get returns a buffer of size bytes, which may hold another call's bytes.
	Get(size int) ([]byte, error)
}

// Payload returns the opaque whose length word is at offset in Msg, whether it
// came inline or in a Read chunk, and the offset of what follows it. As in
// Linux, the last item of a call may lack its padding, or have a longer chunk.
func (r *Request) Payload(offset int) (data []byte, next int, err error) {
	if offset < 0 || offset > len(r.Msg)-4 {
		return nil, 0, fmt.Errorf("xprt: %w: it ends before a payload's length", ErrInvalidCall)
	}
	n := int64(word(r.Msg[offset:]))
	padded := (n + 3) &^ 3
	next = offset + 4
	for _, p := range r.Payloads {
		if p.Position != next {
			continue
		}
		if size := int64(len(p.Data)); size < n || size > padded && next < len(r.Msg) {
			return nil, 0, fmt.Errorf("xprt: %w: a payload of %d bytes in a Read chunk of %d", ErrInvalidCall, n, size)
		}
		return p.Data[:n:n], next, nil
	}
	if n > int64(len(r.Msg)-next) {
		return nil, 0, fmt.Errorf("xprt: %w: it ends inside a payload of %d bytes", ErrInvalidCall, n)
	}
	return r.Msg[next:][:n:n], int(min(int64(next)+padded, int64(len(r.Msg)))), nil
}

// Reader returns the whole call as one stream, from its XID on, with each of
// its Payloads and their XDR padding where they belong. It copies nothing
// beforehand, and is valid as long as the Request's buffers are.
func (r *Request) Reader() io.Reader {
	pieces := make(net.Buffers, 0, 1+3*len(r.Payloads))
	rpcmsg.Pieces(r.Msg, r.Payloads, func(piece []byte) {
		if len(piece) > 0 {
			pieces = append(pieces, piece)
		}
	})
	return &pieces
}

// Alloc returns a zeroed buffer for Msg or a payload, which is given back by itself
// after Done. It comes from the server's memory budget, and a NIC can send it
// without registering it. The error matches [ErrTooLarge] if the call offered no
// room for a reply that large.
func (r *Response) Alloc(size int) ([]byte, error) {
	return r.Fill(size, func(buf []byte) (int, error) {
		clear(buf)
		return size, nil
	})
}

// Fill is Alloc for a handler that writes the whole of what it sends, and so need
// not pay for clearing it. fill gets a buffer of size bytes that may hold another
// call's, and says how many it has written at the start, as an [io.Reader] does.
// Fill returns those and no more, with fill's error.
func (r *Response) Fill(size int, fill func(buf []byte) (n int, err error)) (buf []byte, err error) {
	switch {
	case size < 0 || size > maxMaxMessage:
		return nil, noRoom(size)
	case r.Memory == nil || size == 0:
		buf = make([]byte, size)
	default:
		if buf, err = r.Memory.Get(size); err != nil {
			return nil, err
		}
	}
	n, err := fill(buf[:size:size])
	if n < 0 || n > size {
		return nil, fmt.Errorf("xprt: Response.Fill's function claims %d bytes in a buffer of %d", n, size)
	}
	return buf[:n:n], err
}

func noRoom(size int) error {
	return fmt.Errorf("xprt: %w: the call left no room for %d more bytes of reply", ErrTooLarge, size)
}

var errHandler = errors.New("the handler failed")

// check returns the length of the whole reply that a handler has made to req. fault is
// how the handler failed, if it did. After an error the reply is SYSTEM_ERR.
func (r *Response) check(xid uint32, req *Request, o *observe.Observer, fault error) (size int64, err error) {
	// A reply that is too long is left to the caller, which on RDMA answers ERR_CHUNK.
	if size, err = serve.Check(xid, &r.Msg, &r.Payloads, math.MaxInt, fault); err != nil {
		o.Log(slog.LevelError, "handler failed", slog.String("peer", req.RemoteAddr.String()),
			slog.Uint64("xid", uint64(xid)), slog.String("cause", err.Error()))
		err = fmt.Errorf("%w: %w", errHandler, err)
	}
	return size, err
}

// finish tells the handler that its buffers are free. No lock may be held.
func (r *Response) finish(o *observe.Observer) {
	if err := serve.Finish(r.Done); err != nil {
		o.Log(slog.LevelError, "Response.Done panicked", slog.String("cause", err.Error()))
	}
}
