package stream

import (
	"context"
	"maps"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// Route returns a handler that gives a call to its program's handler, or else
// to other. If that is nil, the call gets PROG_UNAVAIL.
//
// It suits a client that sends MOUNT and NFS on one connection: NFS goes to a
// [ToRDMA], and MOUNT, program 100005, to a [ToTCP].
func Route(other xprt.Handler, byProgram map[uint32]xprt.Handler) xprt.Handler {
	byProgram = maps.Clone(byProgram)
	return xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		h, ok := byProgram[rpcmsg.MethodOf(req.Msg).Program]
		if !ok {
			h = other
		}
		if h == nil {
			answer(req, resp, rpcmsg.ProgUnavail)
			return
		}
		h.ServeRPC(ctx, req, resp)
	})
}
