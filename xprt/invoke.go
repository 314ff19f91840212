package xprt

import (
	"errors"
	"fmt"
	"log/slog"
	"math"

	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/serve"
)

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
