package bridge

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// verdictLife is how long a server is taken to stay the same one.
const verdictLife = 10 * time.Second

var (
	null4     = rpcmsg.Method{Program: cli.NFSProgram, Version: 4, Procedure: 0}
	compound4 = rpcmsg.Method{Program: cli.NFSProgram, Version: 4, Procedure: 1}
)

// A versionCheck speaks up for an NFSv3 server that ignores a call's version, as
// go-nfs and rclone do. A mount with no version starts with a NULL call of
// NFSv4, and goes on to NFSv3 only if that gets PROG_MISMATCH. So when such a
// call succeeds, the check sends an empty COMPOUND to see if it should have.
type versionCheck struct {
	next xprt.Handler
	last atomic.Pointer[verdict]
}

type verdict struct {
	only3   bool
	expires time.Time
}

func (v *versionCheck) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	v.next.ServeRPC(ctx, req, resp)
	if rpcmsg.MethodOf(req.Msg) != null4 {
		return
	}
	var call rpcmsg.Call
	if _, err := call.Parse(req.Msg); err != nil || call.Cred.Flavor == rpcmsg.AuthGSS { // RPCSEC_GSS makes its contexts by NULL calls
		return
	}
	if stat, _, ok := accepted(resp.Msg); ok && stat == rpcmsg.Success && v.only3(ctx, req, call) {
		mismatch := rpcmsg.Reply{XID: call.XID, Stat: rpcmsg.ProgMismatch, Low: 3, High: 3}
		resp.Msg, resp.Payloads = mismatch.Append(nil), nil
	}
}

// only3 asks on the client's own connection to the server, under the XID of the
// NULL call. That call is over at the server and still open at the client, so
// no other has its XID.
func (v *versionCheck) only3(ctx context.Context, null *xprt.Request, call rpcmsg.Call) bool {
	if last := v.last.Load(); last != nil && time.Now().Before(last.expires) {
		return last.only3
	}
	// The arguments are an empty tag, minor version 0 and no operations (RFC 7530,
	// section 15.2). NFSv3 reads them as a GETATTR with an empty handle.
	const emptyCompound = 12
	call.Method = compound4
	msg := append(call.Append(nil), make([]byte, emptyCompound)...)
	var resp xprt.Response
	v.next.ServeRPC(ctx, &xprt.Request{Msg: msg, MaxReply: null.MaxReply, RemoteAddr: null.RemoteAddr, Conn: null.Conn}, &resp)
	defer release(&resp)

	stat, results, ok := accepted(resp.Msg)
	if ok && stat == rpcmsg.SystemErr {
		return false
	}
	// Even a refusal of the minor version has a status, a tag and a count.
	only3 := ok && (stat == rpcmsg.Success && len(results) < emptyCompound || stat == rpcmsg.GarbageArgs || stat == rpcmsg.ProgMismatch)
	v.last.Store(&verdict{only3, time.Now().Add(verdictLife)})
	return only3
}
