package xprt

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"

	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/serve"
)

var errHandler = errors.New("the handler failed")

// runHandler runs a handler, and then calls reply with the length of the whole
// reply, even if the handler ends the goroutine. If the handler fails, the reply
// is SYSTEM_ERR and err says why.
func runHandler(ctx context.Context, h Handler, req *Request, resp *Response, o *observe.Observer, reply func(size int64, err error)) {
	xid := word(req.Msg)
	// A reply that is too long is left to the caller, which on RDMA answers ERR_CHUNK.
	serve.Run(xid, func() { h.ServeRPC(ctx, req, resp) }, &resp.Msg, &resp.Payloads, math.MaxInt, func(size int64, err error) {
		if err != nil {
			o.Log(slog.LevelError, "handler failed", slog.String("peer", req.RemoteAddr.String()),
				slog.Uint64("xid", uint64(xid)), slog.String("cause", err.Error()))
			err = fmt.Errorf("%w: %w", errHandler, err)
		}
		reply(size, err)
	})
}

// finish tells the handler that its buffers are free. No lock may be held.
func (r *Response) finish(o *observe.Observer) {
	if err := serve.Finish(r.Done); err != nil {
		o.Log(slog.LevelError, "Response.Done panicked", slog.String("cause", err.Error()))
	}
}
