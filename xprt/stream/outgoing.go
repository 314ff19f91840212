package stream

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/internal/tcp"
)

var errUnsent = errors.New("the call was not sent")

// An outgoing is a call that a link makes.
type outgoing struct {
	tcp.Message
	msg      []byte
	payloads []xprt.Payload
	steps    atomic.Int32 // how many are left of being written and being answered; done follows the last
	done     chan struct{}
	reply    *record.Buffer
	repeated bool      // the other end has had all of it once
	next     *outgoing // among the spares
}

// newOutgoing takes from the link's own spares. A shared pool would carry
// channels in and out of a user's testing/synctest bubbles, which is fatal.
func (k *link) newOutgoing() *outgoing {
	k.mu.Lock()
	defer k.mu.Unlock()
	if c := k.spare; c != nil {
		k.spare = c.next
		return c
	}
	c := &outgoing{done: make(chan struct{}, 1)}
	c.Sent = c.step
	return c
}

func (k *link) freeOutgoing(c *outgoing) {
	c.msg, c.payloads, c.repeated = nil, nil, false
	k.mu.Lock()
	defer k.mu.Unlock()
	c.reply, c.next, k.spare = nil, k.spare, c
}

// step notes that the call has been written or answered, or never will be.
func (c *outgoing) step() {
	if c.steps.Add(-1) == 0 {
		c.done <- struct{}{}
	}
}

// call sends a call, and returns its reply. The error matches errUnsent if the
// other end saw none of it. The call's buffers are free when it returns.
func (k *link) call(ctx context.Context, msg []byte, payloads []xprt.Payload) (*record.Buffer, error) {
	added, err := rpcmsg.CheckPayloads(msg, payloads)
	if size := int64(len(msg)) + added; size > record.MaxFragment {
		err = fmt.Errorf("%w: %d bytes", record.ErrTooLarge, size)
	}
	if err != nil {
		return nil, err
	}
	c := k.newOutgoing()
	defer k.freeOutgoing(c)
	c.msg, c.payloads = msg, payloads
	tcp.Set(&c.Message, msg, payloads)
	xid := xidOf(msg)
	if err := k.submit(xid, c); err != nil {
		return nil, err
	}

	var cause error
	select {
	case <-c.done:
		if c.reply == nil {
			cause = context.Cause(k.ctx)
		}
	case <-ctx.Done():
		cause = context.Cause(ctx)
		k.abandon(xid, c)
	}
	switch {
	case c.reply != nil:
		return c.reply, nil
	case !c.Started() && !c.repeated:
		return nil, fmt.Errorf("%w: %w", errUnsent, cause)
	}
	return nil, cause
}

func (k *link) submit(xid uint32, c *outgoing) (err error) {
	k.mu.Lock()
	switch {
	case k.closed:
		err = fmt.Errorf("%w: %w", errUnsent, context.Cause(k.ctx))
	case k.awaited[xid] != nil:
		err = fmt.Errorf("%w: %#x", xprt.ErrXIDInUse, xid)
	default:
		c.steps.Store(2)
		k.awaited[xid] = c
		k.out.Lend(&c.Message)
	}
	k.unlockAndFlush(len(k.awaited) > 1)
	return err
}

// abandon gives up on a call, and waits until the link has let go of it.
func (k *link) abandon(xid uint32, c *outgoing) {
	k.mu.Lock()
	if k.awaited[xid] == c {
		delete(k.awaited, xid)
		c.step()
	}
	k.out.Recall(&c.Message)
	k.mu.Unlock()
	<-c.done
}

// receiveReply takes over a record that is no call. After an error the link has ended.
func (k *link) receiveReply(rec *record.Buffer) error {
	c, err := k.match(rec.B)
	if c != nil {
		c.reply = rec
		c.step()
		return nil
	}
	rec.Release()
	k.server.countStray()
	if err != nil {
		k.broken(err)
	}
	return err
}

// match returns the call that reply answers, or nil.
func (k *link) match(reply []byte) (*outgoing, error) {
	if !isReply(reply) {
		return nil, fmt.Errorf("a record of %d bytes is neither an RPC call nor a reply", len(reply))
	}
	xid := xidOf(reply)
	k.mu.Lock()
	defer k.mu.Unlock()
	c := k.awaited[xid]
	if c == nil && k.serial && len(k.awaited) > 0 {
		return nil, fmt.Errorf("a reply has the XID %#x, which is not its call's", xid)
	}
	delete(k.awaited, xid)
	return c, nil
}

// RoundTrip makes a backchannel call to the client at the other end.
func (k *link) RoundTrip(ctx context.Context, call *xprt.Call) (*xprt.Reply, error) {
	rec, err := k.call(ctx, call.Msg, call.Payloads)
	if err != nil {
		return nil, err
	}
	return &xprt.Reply{Msg: rec.B}, nil
}
