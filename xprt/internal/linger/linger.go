// Package linger lets a call that must not run twice finish after its connection has
// ended, so that there is a reply for the client's repeat.
package linger

import (
	"context"
	"time"

	"github.com/xprtrdma/xprtrdma/xprt"
)

// Default is how long a call usually lingers.
const Default = 2 * time.Minute

// smallCall is the most memory that a call may hold and still linger when its
// server is short of it. It covers the calls that a second run harms most, such as
// REMOVE and RENAME.
const smallCall = 16 << 10

// yieldsAt returns a channel that is closed when the server wants a call's memory
// back. It is nil if the call, with the room for its reply, is within smallCall.
func yieldsAt(req *xprt.Request) <-chan struct{} {
	size := int64(len(req.Msg))
	for _, p := range req.Payloads {
		size += int64(len(p.Data))
	}
	for _, room := range req.WriteChunks {
		size += int64(room)
	}
	if req.Conn != nil { // on a stream MaxReply is only a limit, and nothing is set aside
		size += int64(req.MaxReply)
	}
	if size <= smallCall || req.Origin.Conn == nil {
		return nil
	}
	return req.Origin.Conn.Reclaimed()
}

// Context returns a context for req that has the values of its connection's, and ends
// linger after that. It ends sooner if the server needs the memory of a large call.
func Context(conn context.Context, req *xprt.Request, linger time.Duration) (context.Context, func()) {
	reclaimed := yieldsAt(req)
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(conn))
	stop := context.AfterFunc(conn, func() {
		select {
		case <-time.After(linger):
		case <-reclaimed:
		case <-ctx.Done():
		}
		cancel(context.Cause(conn))
	})
	return ctx, func() {
		stop()
		cancel(nil)
	}
}
