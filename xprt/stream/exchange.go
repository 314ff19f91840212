package stream

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/internal/budget"
)

// An exchange is what one call holds while an adapter passes it on, and until
// its reply has left.
type exchange struct {
	req     *xprt.Request
	resp    *xprt.Response
	flavor  uint32       // of the call's credential
	binding xprt.Binding // may be nil
	log     *logger
	plan    xprt.Plan
	items   []int
	buffers []*record.Buffer
	memory  budget.Claim // for the reply
	release func()       // free, made once so that setting Done allocates nothing

	// These are for a call that goes on by RDMA.
	call     xprt.Call
	msg      []byte
	payloads []xprt.Payload
	reply    *xprt.Reply
}

var exchanges sync.Pool

func newExchange() *exchange {
	x, ok := exchanges.Get().(*exchange)
	if !ok {
		x = new(exchange)
		x.release = x.free
	}
	return x
}

// clone returns another exchange for the same call, as begin made it.
func (x *exchange) clone() *exchange {
	y := newExchange()
	y.req, y.resp, y.flavor, y.binding, y.log = x.req, x.resp, x.flavor, x.binding, x.log
	y.plan = xprt.Plan{Items: slices.Clone(x.plan.Items), Sinks: slices.Clone(x.plan.Sinks), MaxReply: x.plan.MaxReply}
	return y
}

// begin checks a call. If it is fit to pass on, begin returns its exchange,
// and otherwise answers it.
//
// The server behind cannot be relied on for that: it may meet a bad header with
// silence, or allocate whatever a length word asks for.
func begin(req *xprt.Request, resp *xprt.Response, b xprt.Binding, log *logger) *exchange {
	var h rpcmsg.Call
	n, err := h.Parse(req.Msg)
	if err == nil && len(req.Payloads) > 0 && req.Payloads[0].Position < n {
		err = errors.New("a Read chunk lies inside the RPC header")
	}
	if err == nil && h.Cred.Flavor == rpcmsg.AuthTLS { // The server behind would start TLS with the gateway.
		denial := rpcmsg.Reply{XID: h.XID, Denied: true, Stat: rpcmsg.AuthError, AuthStat: rpcmsg.AuthBadCred}
		resp.Msg = denial.Append(resp.Msg[:0])
		return nil
	}
	x := newExchange()
	x.req, x.resp, x.flavor, x.binding, x.log = req, resp, h.Cred.Flavor, b, log
	if err == nil && b != nil {
		err = b.Call(req.Msg, req.Payloads, &x.plan)
	}
	if err == nil {
		x.padLastItem()
		if req.Conn != nil {
			x.fitCallbacks(func() []xprt.ConnInfo { return []xprt.ConnInfo{req.Conn.Info()} })
		}
		resp.Done = x.release
		return x
	}

	x.free()
	log.warn("bad call", req.RemoteAddr, err)
	reply := h.Refusal(err)
	resp.Msg = reply.Append(resp.Msg[:0])
	return nil
}

// padLastItem supplies the padding of a call that ends with an item and lacks it.
// Linux's server takes such a call, but the one behind may not.
func (x *exchange) padLastItem() {
	msg, items := x.req.Msg, x.plan.Items
	if len(msg)%4 == 0 || len(items) == 0 {
		return
	}
	if at := items[len(items)-1]; at >= 0 && at <= len(msg)-4 {
		if n := int64(binary.BigEndian.Uint32(msg[at:])); n <= int64(len(msg)-at-4) {
			x.req.Msg = append(slices.Clip(msg), make([]byte, max(at+4+rpcmsg.Padded(int(n))-len(msg), 0))...)
		}
	}
}

// shed frees the buffers and the claim at once if the reply is short enough to copy
// to room, which is what resp.Msg started as. So a refusal holds no memory, and a
// handler that then tries another gateway cannot wait for what it holds itself.
func (x *exchange) shed(room []byte) {
	if resp := x.resp; len(resp.Payloads) == 0 && len(resp.Msg) <= shortReply {
		resp.Msg = append(room[:0], resp.Msg...)
		x.releaseBuffers()
	}
}

// shortReply covers every refusal, and NFS's reply to a WRITE.
const shortReply = rpcmsg.MaxReplyHeader

func (x *exchange) releaseBuffers() {
	for _, b := range x.buffers {
		b.Release()
	}
	clear(x.buffers)
	x.reply.Release()
	x.memory.Release()
	x.buffers, x.reply = x.buffers[:0], nil
}

// free gives back all that x holds. A nil x is allowed.
func (x *exchange) free() {
	if x == nil {
		return
	}
	x.releaseBuffers()
	clear(x.payloads)
	clear(x.call.Sinks)
	*x = exchange{
		plan:  xprt.Plan{Items: x.plan.Items[:0], Sinks: x.plan.Sinks[:0]},
		call:  xprt.Call{Sinks: x.call.Sinks[:0]},
		items: x.items[:0], buffers: x.buffers[:0], msg: x.msg[:0], payloads: x.payloads[:0], release: x.release,
	}
	exchanges.Put(x)
}

// answer gives a call an accepted reply that has only a status.
func answer(req *xprt.Request, resp *xprt.Response, stat uint32) {
	resp.Msg, resp.Payloads = rpcmsg.AppendAccepted(resp.Msg[:0], xidOf(req.Msg), stat), nil
}

// fail answers with SYSTEM_ERR. It logs why, unless the client has gone.
func (x *exchange) fail(ctx context.Context, err error) {
	if !errors.Is(ctx.Err(), context.Canceled) {
		x.log.warn("call not passed on", x.req.RemoteAddr, err)
	}
	answer(x.req, x.resp, rpcmsg.SystemErr)
}

// isNull reports whether the call is a probe, which is better failed than kept waiting.
func (x *exchange) isNull() bool { return rpcmsg.MethodOf(x.req.Msg).Procedure == 0 }

// isSigned reports whether the call has RPCSEC_GSS. Its bytes cannot be sent twice,
// because the server drops a sequence number that it has seen (RFC 2203, section
// 5.3.3.1). Only the client can repeat it, on a new connection.
func (x *exchange) isSigned() bool { return x.flavor == rpcmsg.AuthGSS }

// defaultMaxReply is the room to make for a reply that the binding does not bound.
const defaultMaxReply = 1<<20 + 64<<10

// replyRoom returns how long the reply can be. If the plan has no bound, it makes
// unknown the bound.
func (x *exchange) replyRoom(unknown int) int64 {
	plan := &x.plan
	if plan.MaxReply <= 0 {
		plan.MaxReply, plan.Sinks = unknown, plan.Sinks[:0]
	}
	room := int64(plan.MaxReply)
	for _, size := range plan.Sinks {
		room += int64(max(size, 0))
	}
	return room
}

// relay makes the call on a link, and answers with its reply.
func (x *exchange) relay(ctx context.Context, k *link) error {
	rec, err := k.call(ctx, x.req.Msg, x.req.Payloads)
	if err != nil {
		return err
	}
	x.buffers = append(x.buffers, rec)
	if x.memory.Active() {
		x.memory.Resize(int64(cap(rec.B)))
	}
	x.respond(ctx, rec.B, nil)
	return nil
}

var errNoBinding = errors.New("the call offers a Write chunk, which only a Binding can fill; for NFS, set Binding to nfsbind.New(nil)")

// respond answers with reply, whose eligible items become payloads. placed is
// as in [xprt.Reply].
func (x *exchange) respond(ctx context.Context, reply []byte, placed [][]byte) {
	var err error
	if x.binding != nil {
		x.items, err = x.binding.Reply(x.req.Msg, reply, placed, x.items)
	} else if len(x.req.WriteChunks) > 0 {
		x.log.warn("no binding", x.req.RemoteAddr, errNoBinding)
	}

	// A reply that the binding cannot follow is the client's to judge, unless
	// an item that belongs in a chunk, or came in one, may lie past that point.
	chunks := len(x.req.WriteChunks)
	for i, p := range placed {
		if len(p) > 0 {
			chunks = max(chunks, i+1)
		}
	}
	if len(x.items) >= chunks {
		err = nil
	}
	switch resp := x.resp; {
	case err != nil:
	case len(x.items) == 0:
		resp.Msg = reply
	default:
		resp.Msg, resp.Payloads, err = cut(resp.Msg[:0], resp.Payloads[:0], reply, x.items, placed)
	}
	if err != nil {
		x.fail(ctx, fmt.Errorf("the server's reply: %w", err))
	}
}

// cut appends to rest the message without the bytes of its items, and those to
// payloads. The bytes of an item for which placed has any are not in msg.
//
// Some servers end a message with an item and too little or too much padding. The
// result has the right amount once its payloads are put back.
func cut(rest []byte, payloads []xprt.Payload, msg []byte, items []int, placed [][]byte) ([]byte, []xprt.Payload, error) {
	at := 0
	for i, item := range items {
		if item < at || item > len(msg)-4 || item%4 != 0 {
			return rest, nil, fmt.Errorf("the binding names an item at offset %d, in a message of %d bytes", item, len(msg))
		}
		rest, at = append(rest, msg[at:item+4]...), item+4
		data, inline := msg[at:], true
		if i < len(placed) && len(placed[i]) > 0 {
			data, inline = placed[i], false
		}
		n := binary.BigEndian.Uint32(msg[item:])
		if int64(n) > int64(len(data)) {
			return rest, nil, fmt.Errorf("an item claims %d bytes and has %d", n, len(data))
		}
		payloads = append(payloads, xprt.Payload{Position: len(rest), Data: data[:n]})
		if inline {
			at = min(at+rpcmsg.Padded(int(n)), len(msg))
		}
	}
	if len(msg)-at < 4 {
		return rest, payloads, nil
	}
	return append(rest, msg[at:]...), payloads, nil
}
