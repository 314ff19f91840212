package xprt

import (
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt/internal/bufpool"
	"github.com/xprtrdma/xprtrdma/xprt/internal/chunks"
)

// A Payload is the bytes of an XDR item that is kept apart from its message.
type Payload struct {
	// Position is the offset in the message, as it is without its payloads, at
	// which Data belongs: for an opaque, just past its length word. It is a
	// multiple of 4, and payloads are listed in its order.
	Position int

	// Data has no XDR padding.
	Data []byte
}

// A Call is an encoded RPC call. The Call and all its buffers belong to the
// client until the call ends, and can then be reused.
type Call struct {
	// Msg is the call from its XID on, without its payloads.
	Msg []byte

	// Payloads go inline if all fits. Otherwise one payload goes in a Read
	// chunk, with no copy. Several are copied into one long call, because
	// Linux's server mishandles several Read chunks.
	Payloads []Payload

	// Sinks are buffers for the reply's payloads, in order, offered as Write
	// chunks. They are not offered when the largest reply fits inline, or when
	// MaxReply alone does not. [Reply.Payload] finds the data either way. A sink
	// whose length is no multiple of 4 is filled by a copy, because some servers
	// need room for the XDR padding.
	Sinks [][]byte

	// MaxReply bounds the reply, RPC header included, without the bytes that go
	// to Sinks. If that may not fit inline, a Reply chunk is offered. Zero means
	// that it fits in 512 bytes.
	MaxReply int

	// Deadline, unless zero, ends the call as a context's would, but costs no
	// allocation.
	Deadline time.Time

	// AtMostOnce makes the call fail, rather than go out again, if its
	// connection is lost after it was sent.
	AtMostOnce bool

	// ResendAfter, unless zero, is how long the call's first sending waits for a
	// reply before the call goes again. It is for a program whose servers may drop
	// a call and expect its repeat, as NFS's do. Each later wait is twice the last,
	// for up to [Config.Reconnects] repeats. On RDMA each takes a new connection.
	// AtMostOnce overrides it.
	ResendAfter time.Duration

	// BeforeSend, if set, is called before each sending, with no lock held. It may
	// sign the call, by changing the bytes of Msg and Payloads, but not the XID or
	// any length. It must not block. Its error ends the call.
	BeforeSend func(*Call) error

	// Settled, if set, says when the server has finished with a call that ended
	// with [ErrMayHaveRun]. It is called once for such a call and never for another,
	// on any goroutine, and must not block. It gets nil once a reply has come. It
	// gets an error if the connection has ended first, and the call may then still be
	// running. So the client keeps that connection open for up to five minutes, where
	// it would otherwise hang up to be rid of a cancelled call.
	Settled func(error)
}

// A RoundTripper makes calls. A [Client] is one, and so is a [ServerConn] for the
// backchannel. One that wraps another must keep the contract of [Call] and of
// [ErrMayHaveRun].
type RoundTripper interface {
	// RoundTrip makes a call and waits for its reply, which the caller releases.
	RoundTrip(ctx context.Context, call *Call) (*Reply, error)

	// NextXID returns an XID that no recent call has had.
	NextXID() uint32
}

// beforeSend runs the call's hook, if it has one, and checks that the call still
// has its XID and the size that was measured.
func (call *Call) beforeSend(size chunks.Size) error {
	if call.BeforeSend == nil {
		return nil
	}
	xid := word(call.Msg)
	if err := call.BeforeSend(call); err != nil {
		return err
	}
	after, err := measure(call, math.MaxInt32)
	if err == nil && (after.Call != size.Call || word(call.Msg) != xid) {
		err = fmt.Errorf("%w: BeforeSend changed its XID or its length", ErrInvalidCall)
	}
	return err
}

const defaultMaxReply = 512

// A Reply is an encoded RPC reply. It is valid until Release.
type Reply struct {
	// Msg is the reply from its XID on, without the payloads in Placed.
	Msg []byte

	// Placed has, for each of the call's Sinks, the part that the server wrote
	// to directly. It is empty for a payload that stayed in Msg.
	//
	// Its length need not be the item's. Servers count the padding, and up to 3
	// bytes that pass for padding may not have fitted the sink. Go by the length
	// word in Msg, as [Reply.Payload] does.
	Placed [][]byte

	live    bool // came from newReply, and is not yet released
	spoiled bool // was released under the race detector
	inline  []byte
	chunk   []byte // the Reply chunk's buffer, which is zero past dirty
	dirty   int
	pool    *bufpool.Pool
	record  *record.Buffer // holds Msg, if it came over TCP
}

var replies = sync.Pool{New: func() any { return new(Reply) }}

func newReply() *Reply {
	r := replies.Get().(*Reply)
	r.live = true
	return r
}

// Payload returns the opaque whose length word is at offset in Msg and for
// which Sinks[i] was given, and the offset of what follows it. The data is
// always the start of that sink: if it came in Msg, it is copied there.
//
// As in Linux, padding may be missing at the end of the reply, and the server may
// count more bytes in a Write chunk than the opaque has.
func (r *Reply) Payload(i, offset int) (data []byte, next int, err error) {
	if i < 0 || i >= len(r.Placed) {
		return nil, 0, fmt.Errorf("xprt: %w: it had no sink %d", ErrInvalidCall, i)
	}
	if offset < 0 || offset > len(r.Msg)-4 {
		return nil, 0, fmt.Errorf("xprt: %w: it ends before a payload's length", ErrBadReply)
	}
	placed, rest := r.Placed[i], r.Msg[offset+4:]
	claimed := binary.BigEndian.Uint32(r.Msg[offset:])
	if uint64(claimed) > uint64(cap(placed)) {
		return nil, 0, fmt.Errorf("xprt: %w: a payload of %d bytes for a sink of %d", ErrBadReply, claimed, cap(placed))
	}
	switch n := int(claimed); {
	// Among several sinks, a much longer chunk may be another payload's.
	case len(placed) == n, n > 0 && len(placed) > n && (len(r.Placed) == 1 || len(placed) <= n+chunks.MaxPadding):
		return placed[:n], offset + 4, nil
	case len(placed) > 0:
		return nil, 0, fmt.Errorf("xprt: %w: a payload of %d bytes, of which %d were placed", ErrBadReply, n, len(placed))
	case len(rest) < n:
		return nil, 0, fmt.Errorf("xprt: %w: it ends inside a payload of %d bytes", ErrBadReply, n)
	default:
		return append(placed, rest[:n]...), min(offset+4+rpcmsg.Padded(n), len(r.Msg)), nil
	}
}

// Release gives the reply's memory back. Call it once. Holding a reply does
// not hold up the connection, and it stays valid after the client is closed.
//
// Under the race detector a released reply is overwritten and never used again,
// so that a later use of its bytes is reported, and a second Release panics.
func (r *Reply) Release() {
	switch {
	case r == nil:
	case race.Enabled:
		r.spoil()
	case r.live:
		if r.chunk != nil {
			clear(r.chunk[:r.dirty])
			r.pool.Put(r.chunk)
		}
		r.record.Release()
		clear(r.Placed)
		placed, inline := r.Placed[:0], r.inline
		*r = Reply{}
		r.Placed, r.inline = placed, inline
		replies.Put(r)
	}
}

// spoil is Release under the race detector.
func (r *Reply) spoil() {
	if r.spoiled {
		panic("xprt: Reply.Release was called twice; without the race detector that would free another call's reply")
	}
	if !r.live {
		return // The application made it, so its memory is not ours.
	}
	race.Spoil(r.inline)
	r.record.Release() // which spoils it too
	if r.chunk != nil {
		race.Spoil(r.chunk[:r.dirty])
		r.pool.Discard(r.chunk)
	}
	*r = Reply{spoiled: true}
}

// measure checks a call against its contract and the limit.
func measure(call *Call, limit int) (chunks.Size, error) {
	if call == nil || len(call.Msg) < 8 || len(call.Msg)%4 != 0 || word(call.Msg[4:]) != rpcmsg.TypeCall {
		return chunks.Size{}, fmt.Errorf("%w: Msg must be whole XDR words that start with an XID and CALL, with no record mark", ErrInvalidCall)
	}
	if call.MaxReply < 0 {
		return chunks.Size{}, fmt.Errorf("%w: MaxReply is %d", ErrInvalidCall, call.MaxReply)
	}
	payloads, err := rpcmsg.CheckPayloads(call.Msg, call.Payloads)
	if err != nil {
		return chunks.Size{}, fmt.Errorf("%w: %w", ErrInvalidCall, err)
	}
	var sinks int64
	for _, s := range call.Sinks {
		sinks += (int64(len(s)) + 3) &^ 3
	}
	maxReply := call.MaxReply
	if maxReply == 0 {
		maxReply = min(defaultMaxReply, limit)
	}
	if n := int64(len(call.Msg)) + payloads; n > int64(limit) {
		return chunks.Size{}, fmt.Errorf("%w: the call has %d bytes, and MaxMessage is %d", ErrTooLarge, n, limit)
	}
	if maxReply > limit || sinks > int64(limit-maxReply) {
		return chunks.Size{}, fmt.Errorf("%w: MaxReply is %d and Sinks have %d bytes, and MaxMessage is %d", ErrTooLarge, maxReply, sinks, limit)
	}
	return chunks.Size{Call: len(call.Msg) + int(payloads), MaxReply: rpcmsg.Padded(maxReply), Sinks: int(sinks)}, nil
}
