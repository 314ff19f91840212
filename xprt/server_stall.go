package xprt

import (
	"fmt"

	"github.com/xprtrdma/xprtrdma/xprt/internal/alarm"
)

// stallTicks is how many ticks without progress make up the IOTimeout.
const stallTicks = 4

// A stallTimer ends a connection whose peer holds the server's memory by not
// serving Reads or not taking Writes. It ticks only while there is such I/O,
// and counts the ticks since a call's I/O last ended, so that no call has to read
// the clock. It is guarded by ServerConn.mu.
type stallTimer struct {
	alarm   alarm.Alarm
	running bool
	pending int // calls whose Reads or Writes are outstanding
	ticks   int // since one of them ended
}

// beginIO notes that a call has posted Reads or Writes, and endIO that they have ended.
func (c *ServerConn) beginIO() {
	t := &c.stalls
	t.pending++
	if t.running {
		return
	}
	t.running, t.ticks = true, 0
	t.alarm.Set(c.server.limits.io / stallTicks)
}

func (c *ServerConn) endIO() {
	c.stalls.pending--
	c.stalls.ticks = 0
	c.heard = true
}

func (c *ServerConn) checkIO() {
	c.mu.Lock()
	defer c.mu.UnlockWithNoWork()
	t, timeout := &c.stalls, c.server.limits.io
	t.ticks++
	switch {
	case t.pending == 0 || c.ended():
		t.running = false
	case t.ticks > stallTicks:
		c.fail(fmt.Errorf("the client took more than %v to serve a Read or take a Write (IOTimeout)", timeout))
	default:
		t.alarm.Set(timeout / stallTicks)
	}
}
