package rsocket

import (
	"net"
	"os"
	"sync"
	"time"
)

// A monitor is a socket's lock, with the ways in which a wait under it can end:
// a change of state, a deadline, and Close.
type monitor struct {
	mu      sync.Mutex
	changed sync.Cond
	closed  bool

	readDeadline, writeDeadline deadline
}

type deadline struct {
	at    time.Time
	timer *time.Timer
}

// await waits until ready. The caller holds mu.
func (m *monitor) await(d *deadline, ready func() bool) error {
	for {
		switch {
		case m.closed:
			return net.ErrClosed
		case !d.at.IsZero() && time.Until(d.at) <= 0:
			return os.ErrDeadlineExceeded
		case ready():
			return nil
		}
		m.changed.Wait()
	}
}

// beginClose ends every wait, and reports whether this is the first Close. The
// caller holds mu.
func (m *monitor) beginClose() bool {
	if m.closed {
		return false
	}
	m.closed = true
	m.move(&m.readDeadline, time.Time{})
	m.move(&m.writeDeadline, time.Time{})
	return true
}

// linger is Close's wait. It ends when done, or after limit. The caller holds mu.
func (m *monitor) linger(limit time.Duration, done func() bool) {
	var d deadline
	m.move(&d, time.Now().Add(limit))
	defer m.move(&d, time.Time{})
	for !done() && time.Until(d.at) > 0 {
		m.changed.Wait()
	}
}

// move changes a deadline. The caller holds mu.
func (m *monitor) move(d *deadline, at time.Time) {
	d.at = at
	m.changed.Broadcast()
	switch {
	case d.timer == nil && !at.IsZero():
		d.timer = time.AfterFunc(time.Until(at), func() {
			m.mu.Lock()
			defer m.mu.Unlock()
			m.changed.Broadcast()
			if wait := time.Until(d.at); wait > 0 { // the wall clock was set back
				d.timer.Reset(wait)
			}
		})
	case !at.IsZero():
		d.timer.Reset(time.Until(at))
	case d.timer != nil:
		d.timer.Stop()
	}
}

func (m *monitor) set(at time.Time, deadlines ...*deadline) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		return opError("set", nil, nil, net.ErrClosed)
	}
	for _, d := range deadlines {
		m.move(d, at)
	}
	return nil
}

func (m *monitor) SetDeadline(t time.Time) error {
	return m.set(t, &m.readDeadline, &m.writeDeadline)
}

func (m *monitor) SetReadDeadline(t time.Time) error { return m.set(t, &m.readDeadline) }

func (m *monitor) SetWriteDeadline(t time.Time) error { return m.set(t, &m.writeDeadline) }

// opError wraps err, which may be nil, as package net does.
func opError(op string, local, remote net.Addr, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: "rsocket", Source: local, Addr: remote, Err: err}
}
