// Package nfsbind is NFS's binding to RPC-over-RDMA (RFC 8267), for NFSv3,
// NFSACL and NFSv4.0, 4.1 and 4.2. It finds the data of READ and WRITE and the
// targets of symbolic links in encoded messages, bounds replies, and lowers the
// I/O sizes that a server advertises. It does not allocate.
//
// It plans only what Linux's server gets right: a Write chunk for a READ that
// is alone in its call, and otherwise a Reply chunk. When it examines a reply
// it finds every eligible item, so a server takes whatever a client offers.
//
// A call with a Read chunk for any other item, such as REMOVE's name, is refused.
// In a gateway, the sizes that CREATE_SESSION states for the backchannel are
// lowered to what fits inline.
//
// Bodies that RPCSEC_GSS wraps for integrity or privacy are left alone. They
// travel as long calls and in Reply chunks, and their sizes are not lowered.
package nfsbind

import (
	"cmp"
	"math"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// Config holds the binding's settings. A zero field means its default.
type Config struct {
	// MaxIO is the longest READ or WRITE. Larger sizes are lowered to it in
	// FSINFO and in the attributes maxread and maxwrite, and a READ that asks
	// for more becomes a short one. Keep it under the transport's MaxMessage.
	// The default is 1 MiB, which is the most that Linux's client uses. A
	// negative value leaves all sizes as they are.
	MaxIO int

	// MaxUnbounded is the room for a result that the protocol does not bound,
	// such as an NFSv4 ACL or extended attribute. A longer one fails its call
	// with [xprt.ErrChunk]. The default, also if it is negative, is 128 KiB.
	MaxUnbounded int
}

const defaultMaxIO = 1 << 20

type binding struct {
	maxIO        uint32
	maxUnbounded int
}

// New returns the binding. cfg may be nil.
func New(cfg *Config) xprt.Binding {
	if cfg == nil {
		cfg = new(Config)
	}
	b := &binding{maxIO: math.MaxUint32, maxUnbounded: min(cmp.Or(max(cfg.MaxUnbounded, 0), 128<<10), unbounded)}
	if cfg.MaxIO >= 0 {
		b.maxIO = uint32(min(cmp.Or(cfg.MaxIO, defaultMaxIO), unbounded))
	}
	return b
}

// body parses a call's header, and returns the offset of the arguments. The
// method is zero if they cannot be read.
func body(call []byte) (rpcmsg.Method, int) {
	var h rpcmsg.Call
	n, err := h.Parse(call)
	if err != nil || wrapped(h.Cred) {
		return rpcmsg.Method{}, 0
	}
	return h.Method, n
}

func (b *binding) Call(call []byte, payloads []xprt.Payload, plan *xprt.Plan) error {
	method, off := body(call)
	w := walker{Decoder: nfsproto.Decoder{Msg: call, Off: off}, maxIO: b.maxIO, payloads: payloads, collect: true, items: plan.Items}
	var reply replyBound
	if method == compound {
		// An NFSv4 server has a status of its own for each fault, and runs the
		// operations before it. So the call goes to it, with no bound.
		reply = b.boundCompound(&w)
		plan.CallbackSizes = w.callbackSizes
		if w.Err != nil {
			plan.Items = w.items
			return w.checkPayloads()
		}
	} else if p := find(method); p != nil {
		reply.size = b.bound(&w, p)
		if method == read3 {
			reply.data = w.extra
		}
		if w.Err != nil {
			return w.Err
		}
	} else {
		return nil
	}
	if err := w.checkPayloads(); err != nil {
		return err
	}
	plan.Items = w.items
	plan.MaxReply = rpcmsg.MaxReplyHeader + reply.size
	if reply.data > 0 && reply.size < unbounded {
		plan.Sinks = append(plan.Sinks, reply.data)
		plan.MaxReply -= rpcmsg.Padded(reply.data)
	}
	return nil
}

// A replyBound is the most bytes of a result, and how many of those may go to
// a Write chunk.
type replyBound struct{ size, data int }

// bound steps over the arguments of p, and returns the most bytes of its result.
func (b *binding) bound(w *walker, p *procedure) int {
	w.extra = 0
	w.walk(p.args)
	size, extra := p.result.max, min(rpcmsg.Padded(w.extra), unbounded)
	if size == unbounded {
		size = b.maxUnbounded
	}
	if w.extra == unbounded && p.args == attrRequest {
		extra = b.maxUnbounded
	}
	return sum(size, extra)
}

func (b *binding) boundCompound(w *walker) replyBound {
	reply := replyBound{size: sum(12, min(len(w.opaque()), unbounded))} // the status, the tag's echo and the count
	w.Word()                                                            // the minor version
	readers := 0
	for n := w.Word(); n > 0 && w.Err == nil; n-- {
		op, p := w.operation()
		reply.size = sum(reply.size, sum(4, b.bound(w, p)))
		if op == nfsproto.OpRead {
			reply.data = w.extra
		}
		if op == nfsproto.OpRead || op == nfsproto.OpReadlink || op == nfsproto.OpReadPlus {
			readers++
		}
	}
	// Linux's server gives a Write chunk to the first of these that has any
	// data, whichever it was meant for, and misplaces a READLINK's.
	if readers > 1 {
		reply.data = 0
	}
	return reply
}

func (b *binding) Reply(call, reply []byte, placed [][]byte, items []int) ([]int, error) {
	method, _ := body(call)
	p := find(method)
	if p == nil && method != compound {
		return items, nil
	}
	var h rpcmsg.Reply
	off, err := h.Parse(reply)
	if err != nil || h.Denied || h.Stat != rpcmsg.Success {
		return items, err
	}
	w := walker{Decoder: nfsproto.Decoder{Msg: reply, Off: off}, maxIO: b.maxIO, placed: placed, collect: true, items: items}
	if p != nil {
		w.walk(p.result)
		return w.items, w.Err
	}
	w.Word()   // the status
	w.opaque() // the tag
	for n := w.Word(); n > 0 && w.Err == nil; n-- {
		_, p := w.operation()
		w.walk(p.result)
	}
	return w.items, w.Err
}

// NonIdempotent reports whether req is an NFS call that must not run twice,
// and so is one for a duplicate-request cache to hold. A COMPOUND that starts
// with SEQUENCE is not, because its session has a cache of its own.
func NonIdempotent(req *xprt.Request) bool {
	method, off := body(req.Msg)
	if method != compound {
		p := find(method)
		return p != nil && p.effect == changes
	}
	w := walker{Decoder: nfsproto.Decoder{Msg: req.Msg, Off: off}, maxIO: math.MaxUint32, payloads: req.Payloads}
	w.opaque() // the tag
	w.Word()   // the minor version
	for n := w.Word(); n > 0 && w.Err == nil; n-- {
		op, p := w.operation()
		if op == nfsproto.OpSequence || p.effect == changes {
			return op != nfsproto.OpSequence
		}
		w.walk(p.args)
	}
	return w.Err == errUnknown
}
