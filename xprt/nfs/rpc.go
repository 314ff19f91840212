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
	"github.com/xprtrdma/xprtrdma/xprt/gss"
	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

const (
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
	*settings
	routes []*route
	turn   atomic.Uint64 // of the routes
	doubts doubts

	// life ends when the mount is closed, which then waits for background.
	life       context.Context
	background group
}

// A group is goroutines that can be stopped and awaited.
type group struct {
	mu      sync.Mutex
	stopped bool
	running sync.WaitGroup
}

// spawn runs f on a goroutine, unless the group has been stopped.
func (g *group) spawn(f func()) (started bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.stopped {
		g.running.Go(f)
	}
	return !g.stopped
}

// stop waits for the goroutines, which the caller has told to end.
func (g *group) stop() {
	g.mu.Lock()
	g.stopped = true
	g.mu.Unlock()
	g.running.Wait()
}

// deadline returns when a step that starts now has taken too long, or the zero time.
func (c *caller) deadline() time.Time {
	if c.Timeout == 0 {
		return time.Time{}
	}
	return time.Now().Add(c.Timeout)
}

// expiry returns a channel that is ready at the deadline, and never if that is zero.
func expiry(deadline time.Time) <-chan time.Time {
	if deadline.IsZero() {
		return nil
	}
	return time.After(time.Until(deadline))
}

// wait receives from a channel, unless ctx, the deadline or the mount ends first.
func (c *caller) wait(ctx context.Context, event <-chan struct{}, deadline time.Time) error {
	select {
	case <-event:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-expiry(deadline):
		return context.DeadlineExceeded
	case <-c.life.Done():
		return fs.ErrClosed
	}
}

// A request is a call as it is encoded, and then its reply as it is decoded.
// Requests are pooled, so that a READ or WRITE allocates nothing.
type request struct {
	args    nfsproto.Encoder
	res     nfsproto.Decoder
	call    xprt.Call
	reply   *xprt.Reply
	sink    [1][]byte
	payload [1]xprt.Payload
	pacer

	routes []*route // those that it may take
	sticky handle   // if set, the file whose calls must all take one route
	route  *route   // the one that it took last

	touches  [2]scope // if the call changes something
	sendings *sendings
	repeated bool // the change has been sent more than once

	compound // for version 4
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
func (c *caller) newRequest(program, version, procedure uint32, cred rpcmsg.Auth) *request {
	r := requests.Get().(*request)
	header := rpcmsg.Call{Method: rpcmsg.Method{Program: program, Version: version, Procedure: procedure}, Cred: cred}
	r.args.Msg = header.Append(r.args.Msg)
	r.routes, r.deadline = c.routes, c.deadline()
	r.call.MaxReply, r.call.ResendAfter = smallReply, resendAfter
	return r
}

func (r *request) free() {
	r.reply.Release()
	*r = request{args: nfsproto.Encoder{Msg: r.args.Msg[:0]}, sendings: r.sendings}
	requests.Put(r)
}

// fail makes err the request's error, whatever that was, and returns it.
func (r *request) fail(err error) error {
	r.res = nfsproto.Decoder{Err: err}
	return err
}

// err returns the first error in making the call or in decoding its reply.
func (r *request) err() error {
	if r.res.Err == nfsproto.ErrShort || r.res.Err == nfsproto.ErrTooLong {
		return badReply("%v", r.res.Err)
	}
	return r.res.Err
}

// changes marks the call as one that changes a file or up to two names.
func (r *request) changes(touches ...scope) {
	copy(r.touches[:], touches)
	r.call.BeforeSend = r.sendings.beforeSend
}

// inTurn waits until no change in doubt meets the request's, and fails it if it cannot.
func (c *caller) inTurn(ctx context.Context, r *request) error {
	for i := range r.touches {
		if err := c.await(ctx, &r.touches[i]); err != nil {
			return r.fail(err)
		}
	}
	return nil
}

func (r *request) putHandle(h handle) { r.args.String(string(h)) }

// putData appends a WRITE's data, which stays where it is.
func (r *request) putData(data []byte) {
	r.args.Word(uint32(len(data)))
	r.payload[0] = xprt.Payload{Position: len(r.args.Msg), Data: data}
	r.call.Payloads = r.payload[:]
}

// expectData appends a READ's offset and count, and names the buffer for its data.
func (r *request) expectData(offset int64, buf []byte) {
	r.args.Uint64(uint64(offset))
	r.args.Word(uint32(len(buf)))
	r.sink[0] = buf[:len(buf):len(buf)]
	r.call.Sinks = r.sink[:]
}

// data decodes a READ's data into that buffer, and returns its length. Nothing
// is decoded after it.
func (r *request) data() int {
	if r.res.Err != nil {
		return 0
	}
	data, _, err := r.reply.Payload(0, r.res.Off)
	r.res.Fail(err)
	return len(data)
}

// roundTrip sends the request under a new XID, and leaves its decoder at the
// procedure's result, or failed. It returns the decoder's error.
func (c *caller) roundTrip(ctx context.Context, r *request) (err error) {
	r.reply.Release()
	r.reply = nil
	if c.life.Err() != nil {
		return r.fail(fs.ErrClosed)
	}
	r.call.Msg, r.call.Deadline = r.args.Msg, r.deadline
	if r.reply, err = c.sendByAnyRoute(ctx, r); err != nil {
		switch {
		case c.life.Err() != nil:
			err = fmt.Errorf("%w: %w", fs.ErrClosed, err)
		case errors.Is(err, gss.ErrAuth):
			err = fmt.Errorf("%w: %w", fs.ErrPermission, err)
		}
		return r.fail(err)
	}
	var header rpcmsg.Reply
	n, err := header.Parse(r.reply.Msg)
	switch {
	case err != nil:
		return r.fail(badReply("%v", err))
	case header.Denied || header.Stat != rpcmsg.Success:
		return r.fail(rpcRefusal(r.reply.Msg))
	}
	r.res = nfsproto.Decoder{Msg: r.reply.Msg, Off: n}
	return nil
}

// rpcRefusal returns the error for a reply in which the server's RPC layer turns
// a call down (RFC 5531, section 9).
func rpcRefusal(reply []byte) error {
	err := oncrpc.ReplyError(reply)
	if errors.Is(err, oncrpc.AuthTooWeak) {
		return fmt.Errorf("%w: %w; the server may want TLS (xprtsec=tls) or Kerberos (sec=krb5p)", fs.ErrPermission, err)
	}
	if _, ok := errors.AsType[oncrpc.AuthError](err); ok {
		return fmt.Errorf("%w: %w", fs.ErrPermission, err)
	}
	if errors.Is(err, oncrpc.ErrProcUnavail) {
		return fmt.Errorf("%w: %w", statusNotSupp, err)
	}
	return err
}

// A pacer spaces the attempts at one step.
type pacer struct {
	deadline time.Time     // or zero
	pause    time.Duration // the latest
}

// backOff waits before a step is tried again because of cause. It returns the error
// with which to give up instead, or nil.
func (c *caller) backOff(ctx context.Context, p *pacer, cause error) error {
	p.pause = min(max(2*p.pause, firstPause), longestPause)
	if !p.deadline.IsZero() && time.Until(p.deadline) < 2*p.pause {
		return cause
	}
	if status := statusOf(cause); c.Waiting != nil && (status == nfsproto.ErrGrace || status == nfsproto.ErrDelay) {
		c.Waiting(cause)
	}
	select {
	case <-time.After(p.pause):
		return nil
	case <-ctx.Done():
		return fmt.Errorf("%w: %w", ctx.Err(), cause)
	case <-c.life.Done():
		return fs.ErrClosed
	}
}
