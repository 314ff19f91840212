package nfs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

const (
	nfsProgram = 100003

	// smallReply bounds a reply that has no list or link in it, without its
	// data. It fits the least inline threshold, so such a reply needs no chunk.
	smallReply = rpcmsg.MaxReplyHeader + 512

	// The pauses before a call is repeated at the server's wish.
	firstPause   = 10 * time.Millisecond
	longestPause = time.Second

	// resendAfter is how long Linux's client waits for the reply to a call that the
	// server may have dropped.
	resendAfter = time.Minute
)

// A caller makes the RPCs of one mount.
type caller struct {
	conn    Conn
	cred    rpcmsg.Auth
	timeout time.Duration // 0 for none

	// life ends when the mount is closed.
	life context.Context

	doubts    doubts
	doubtTime time.Duration // see Config.DoubtTime
}

// deadline returns when a step that starts now has taken too long, or the zero time.
func (c *caller) deadline() time.Time {
	if c.timeout == 0 {
		return time.Time{}
	}
	return time.Now().Add(c.timeout)
}

// wait receives from a channel, unless ctx, the deadline or the mount ends first.
func (c *caller) wait(ctx context.Context, event <-chan struct{}, deadline time.Time) error {
	var expired <-chan time.Time
	if !deadline.IsZero() {
		expired = time.After(time.Until(deadline))
	}
	select {
	case <-event:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-expired:
		return context.DeadlineExceeded
	case <-c.life.Done():
		return fs.ErrClosed
	}
}

// A request is a call as it is encoded, and then its reply as it is decoded.
// Requests are pooled, so that a READ or WRITE allocates nothing.
type request struct {
	encoder
	decoder
	call    xprt.Call
	reply   *xprt.Reply
	sink    [1][]byte
	payload [1]xprt.Payload
	pause   time.Duration // the latest

	touches  [2]scope // if the call changes something
	sendings *sendings
	repeated bool // the transport has sent a change more than once

	compound // for version 4.1
}

// sendings is what the transport tells of a call. It stays with its pooled request,
// since its functions cost allocations.
type sendings struct {
	count   atomic.Int32 // under the latest XID
	outcome chan error   // gets what Call.Settled does

	beforeSend func(*xprt.Call) error
	settled    func(error)
}

func newSendings() *sendings {
	s := &sendings{outcome: make(chan error, 1)}
	s.beforeSend = func(*xprt.Call) error { s.count.Add(1); return nil }
	s.settled = func(err error) { s.outcome <- err }
	return s
}

var requests = sync.Pool{New: func() any { return &request{sendings: newSendings()} }}

// newRequest returns a request that holds the RPC header. The caller frees it.
func (c *caller) newRequest(version, procedure uint32, cred rpcmsg.Auth) *request {
	r := requests.Get().(*request)
	header := rpcmsg.Call{Method: rpcmsg.Method{Program: nfsProgram, Version: version, Procedure: procedure}, Cred: cred}
	r.msg = header.Append(r.msg)
	r.call.MaxReply, r.call.Deadline, r.call.ResendAfter = smallReply, c.deadline(), resendAfter
	return r
}

func (r *request) free() {
	r.reply.Release()
	*r = request{encoder: encoder{r.msg[:0]}, sendings: r.sendings}
	requests.Put(r)
}

// changes marks the call as one that changes a file or up to two names.
func (r *request) changes(touches ...scope) {
	copy(r.touches[:], touches)
	r.call.BeforeSend = r.sendings.beforeSend
}

// inTurn waits until no change in doubt meets the request's. It fails the request
// and reports false if it cannot.
func (c *caller) inTurn(ctx context.Context, r *request) bool {
	for i := range r.touches {
		if err := c.await(ctx, &r.touches[i]); err != nil {
			r.fail(err)
			return false
		}
	}
	return true
}

// mayHaveRun marks the error of a change that the server may have made all the same.
func mayHaveRun(err error) error {
	if err == nil || errors.Is(err, xprt.ErrMayHaveRun) {
		return err
	}
	return fmt.Errorf("%w (%w)", err, xprt.ErrMayHaveRun)
}

// putData appends a WRITE's data, which stays where it is.
func (r *request) putData(data []byte) {
	r.putWords(uint32(len(data)))
	r.payload[0] = xprt.Payload{Position: len(r.msg), Data: data}
	r.call.Payloads = r.payload[:]
}

// expectData names the buffer for a READ's data.
func (r *request) expectData(buf []byte) {
	r.sink[0] = buf[:len(buf):len(buf)]
	r.call.Sinks = r.sink[:]
}

// data decodes a READ's data into that buffer, and returns its length. Nothing
// is decoded after it.
func (r *request) data() int {
	if r.err != nil {
		return 0
	}
	data, _, err := r.reply.Payload(0, len(r.reply.Msg)-len(r.rest))
	r.fail(err)
	return len(data)
}

// roundTrip sends the request under a new XID, and leaves its decoder at the
// procedure's result, or failed. It returns the decoder's error.
func (c *caller) roundTrip(ctx context.Context, r *request) error {
	r.reply.Release()
	r.reply, r.decoder = nil, decoder{}
	if c.life.Err() != nil {
		r.fail(fs.ErrClosed)
		return r.err
	}
	r.setWord(0, c.conn.NextXID())
	r.call.Msg = r.msg
	r.sendings.count.Store(0)
	r.reply, r.err = c.conn.RoundTrip(ctx, &r.call)
	r.repeated = r.repeated || r.sendings.count.Load() > 1
	if r.err != nil {
		if c.life.Err() != nil {
			r.err = fmt.Errorf("%w: %w", fs.ErrClosed, r.err)
		}
		return r.err
	}
	var header rpcmsg.Reply
	switch n, err := header.Parse(r.reply.Msg); {
	case err != nil:
		r.fail(badReply("%v", err))
	case header.Denied || header.Stat != rpcmsg.Success:
		r.fail(rpcRefusal(r.reply.Msg))
	default:
		r.rest = r.reply.Msg[n:]
	}
	return r.err
}

// rpcRefusal returns the error for a reply in which the server's RPC layer turns
// a call down (RFC 5531, section 9).
func rpcRefusal(reply []byte) error {
	err := oncrpc.ReplyError(reply)
	if _, ok := errors.AsType[oncrpc.AuthError](err); ok {
		return fmt.Errorf("%w: %w", fs.ErrPermission, err)
	}
	if errors.Is(err, oncrpc.ErrProcUnavail) {
		return fmt.Errorf("%w: %w", statusNotSupp, err)
	}
	return err
}

// backOff waits before the request is sent again because of cause, and reports
// whether to send it. If not, it has failed the request.
func (c *caller) backOff(ctx context.Context, r *request, cause error) bool {
	r.pause = min(max(2*r.pause, firstPause), longestPause)
	if !r.call.Deadline.IsZero() && time.Until(r.call.Deadline) < 2*r.pause {
		r.decoder = decoder{err: cause}
		return false
	}
	select {
	case <-time.After(r.pause):
		return true
	case <-ctx.Done():
		r.decoder = decoder{err: fmt.Errorf("%w: %w", ctx.Err(), cause)}
	case <-c.life.Done():
		r.decoder = decoder{err: fs.ErrClosed}
	}
	return false
}
