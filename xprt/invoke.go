package xprt

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/trace"
)

var errHandler = errors.New("the handler failed")

// invoke runs a handler and returns the length of its whole reply. If the
// handler fails, the reply is SYSTEM_ERR and err says why.
func invoke(ctx context.Context, h Handler, req *Request, resp *Response, o *trace.Observer) (size int64, err error) {
	xid := word(req.Msg)
	if err = serveSafely(ctx, h, req, resp); err == nil {
		if !rpcmsg.Is(resp.Msg, xid, rpcmsg.TypeReply) {
			err = errors.New("Response.Msg does not start with the call's XID and REPLY")
		} else if size, err = checkPayloads(resp.Msg, resp.Payloads); err == nil {
			return size + int64(len(resp.Msg)), nil
		}
	}
	o.Log(slog.LevelError, "handler failed", slog.String("peer", req.RemoteAddr.String()),
		slog.Uint64("xid", uint64(xid)), slog.String("cause", err.Error()))
	resp.Msg, resp.Payloads = rpcmsg.AppendAccepted(nil, xid, rpcmsg.SystemErr), nil
	return int64(len(resp.Msg)), fmt.Errorf("%w: %w", errHandler, err)
}

func serveSafely(ctx context.Context, h Handler, req *Request, resp *Response) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("panic: %v\n%s", p, debug.Stack())
		}
	}()
	h.ServeRPC(ctx, req, resp)
	return nil
}

// finish tells the handler that its buffers are free, and frees those from
// Alloc. No lock may be held.
func (r *Response) finish(o *trace.Observer) {
	if r.Done != nil {
		callDone(r.Done, o)
		r.Done = nil
	}
	for i, b := range r.held {
		r.pool.Put(b)
		r.held[i] = nil
	}
	r.held = r.held[:0]
}

func callDone(done func(), o *trace.Observer) {
	defer func() {
		if p := recover(); p != nil {
			o.Log(slog.LevelError, "Response.Done panicked", slog.String("cause", fmt.Sprintf("%v\n%s", p, debug.Stack())))
		}
	}()
	done()
}
