package xprt

import (
	"fmt"
	"time"

	"github.com/xprtrdma/xprtrdma/rpcrdma"
)

// On a NIC every credit holds a receive buffer, which cannot be taken back. So
// there a connection starts with a small grant, which doubles whenever the client
// seems to be using it.
const (
	// The first grant is this or a quarter of the most, whichever is more. Only a reply
	// can raise it, so that many calls which all block hold up the connection.
	firstGrant = 16

	// A server cannot see the calls that are on the wire. So it also takes a
	// grant's worth of calls within busyTime to mean that the grant is in use.
	busyTime = 100 * time.Millisecond
)

// A grant is how many calls a server lets a client have in flight.
type grant struct {
	credits, maxCredits int

	// While credits can still grow, calls counts those that came after the time since.
	calls int
	since time.Time
}

// openGrant sets the first grant, and sees that a Receive is ready for each credit,
// since the client may send as soon as it is accepted (RFC 8166, section 3.3.1).
func (c *ServerConn) openGrant() error {
	limits, depth := &c.server.limits, c.info.Caps.RecvDepth
	c.mu.Lock()
	defer c.mu.UnlockWithNoWork()
	c.maxCredits = min(limits.credits, depth-backCredits-spareReceives)
	if c.maxCredits < 1 {
		return fmt.Errorf("the device's receive queue has only %d slots", depth)
	}
	c.credits, c.receiveSize = c.maxCredits, limits.inlineSize
	if c.info.Caps.Lends {
		return nil
	}
	// Some clients that send no private data keep neither to their grant nor to the
	// inline size that they are presumed to have, so those get everything at once.
	if c.peerStated {
		c.receiveSize = min(limits.inlineSize, max(c.inlineRecv, linuxInline))
		if c.info.Caps.PinsReceives {
			c.credits = min(c.maxCredits, max(firstGrant, c.maxCredits/4))
		}
	}
	return c.coverCredits()
}

// coverCredits posts the Receives that the grant and the backchannel lack.
func (c *ServerConn) coverCredits() error {
	need := c.credits + spareReceives
	if c.back.calls != nil || c.credits == c.maxCredits {
		need += backCredits
	}
	if need <= c.receives || c.maxCredits == 0 { // A callback may be queued before openGrant.
		return nil
	}
	return c.addReceives(need - c.receives)
}

// reviewGrant counts a call that has arrived, and raises a grant that is in use.
// The next reply tells the client.
func (c *ServerConn) reviewGrant(h *rpcrdma.Header) {
	if now := time.Now(); now.Sub(c.since) > busyTime {
		c.calls, c.since = 0, now
	}
	c.calls++
	if h.Credits <= uint32(c.credits) || c.calls < c.credits && 2*c.unanswered <= c.credits {
		return
	}
	c.credits, c.since = min(2*c.credits, c.maxCredits), time.Time{}
	if err := c.coverCredits(); err != nil {
		c.fail(err)
	}
}
