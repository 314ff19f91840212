// Package tcp moves the records of ONC RPC on a byte stream, for the client and for
// package stream. It batches as the software providers do: whoever queues a record
// also writes it, the reader writes what its handlers have queued in one system call,
// and nobody but a goroutine of the outbox's own ever waits for the peer.
package tcp

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt/internal/contain"
)

const (
	// maxCopy is the longest record that is cheaper to copy than to lend.
	maxCopy = 8 << 10

	// copyBuffer is the size of the buffers in which copied records lie end to end.
	copyBuffer = 64 << 10

	// maxCopied is the memory of such buffers past which an outbox is crowded.
	maxCopied = 2 * copyBuffer

	// stagingBuffer is the most bytes of a write that waits for the peer.
	stagingBuffer = 64 << 10

	// maxPieces is the most buffers in one system call.
	maxPieces = 128

	// maxWrites bounds the writes that Flush makes before it leaves the rest to a goroutine.
	maxWrites = 4
)

// A Writer is the sending half of a stream. One goroutine at a time uses it.
type Writer interface {
	// TryWrite writes as much as it can without waiting, which may be nothing.
	TryWrite(pieces [][]byte) (int, error)

	// Write waits until it has written all of p.
	Write(p []byte) (int, error)
}

// A Message is a record whose bytes an Outbox borrows.
type Message struct {
	// Sent is called once, with no lock held, when the bytes are no longer in use:
	// they have been written or copied, or never will be.
	Sent func()

	mark     [record.MarkLen]byte
	parts    [][]byte // none is empty
	written  int      // how many of the parts the stream has whole
	started  bool
	recalled bool
	buffer   *record.Buffer // if the outbox owns the message, its one part
}

// Set makes m the record of msg with its payloads put back, and returns its length.
// The caller must have checked the payloads, and that the length fits one fragment.
func Set[P rpcmsg.Payload](m *Message, msg []byte, payloads []P) (size int) {
	m.parts, m.written, m.started = append(m.parts[:0], m.mark[:]), 0, false
	rpcmsg.Pieces(msg, payloads, func(part []byte) {
		if len(part) > 0 {
			m.parts, size = append(m.parts, part), size+len(part)
		}
	})
	m.mark = record.Mark(size)
	return size
}

// Started reports whether the stream has had any of m. It may be asked from Sent on.
func (m *Message) Started() bool { return m.started }

var ownMessages = sync.Pool{New: func() any { return new(Message) }}

// newOwnMessage returns an empty message of the outbox's own, with room for size bytes.
func newOwnMessage(size int) *Message {
	m := ownMessages.Get().(*Message)
	m.buffer = record.Get(size)
	m.parts, m.written = append(m.parts[:0], m.buffer.B[:0]), 0
	return m
}

func (m *Message) finish() {
	clear(m.parts)
	if m.buffer == nil {
		m.Sent()
		return
	}
	m.buffer.Release()
	m.buffer = nil
	ownMessages.Put(m)
}

// An Outbox has the records that wait to be written to one stream. It is safe for
// concurrent use. It touches borrowed bytes only in steps that do not wait for the
// peer, so their owner can always have them back.
//
// The zero value queues records, but writes none until Start.
type Outbox struct {
	writer Writer
	failed func(error)
	drain  func() // drainQueue, bound once

	// These keep Flush from writing while the reader is about to. See [Reader].
	reading atomic.Uint32
	company atomic.Int32

	// using is held while the bytes of queued messages are read, and comes before mu.
	using  sync.Mutex
	pieces [][]byte

	mu      sync.Mutex
	queue   []*Message
	spare   []*Message    // the memory of a list of finished messages
	open    *Message      // the last of queue, if Copy may still add to it
	copied  int           // the memory of the outbox's own messages
	writing bool          // a goroutine has the right to write
	closed  bool          // nothing more is queued
	idle    chan struct{} // if set, is closed when all has been written
}

// Start gives the outbox its stream, and writes what is queued. failed hears of a write
// that has failed, or of a Sent that has ended its goroutine, and must close the outbox.
func (o *Outbox) Start(w Writer, failed func(error)) {
	o.mu.Lock()
	o.writer, o.failed, o.drain = w, failed, o.drainQueue
	o.mu.Unlock()
	o.flush(false)
}

// Copy queues a copy of a record of that whole size. It does no I/O, so the caller may
// hold locks, and must call Flush afterwards.
func Copy[P rpcmsg.Payload](o *Outbox, msg []byte, payloads []P, size int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.closed {
		appendCopy(o, msg, payloads, size)
	}
}

// TryCopy is Copy for a caller that has no bound of its own on what it queues. It reports
// false if the record is better lent: it is long, or copies have piled up because the peer
// is not reading.
func TryCopy[P rpcmsg.Payload](o *Outbox, msg []byte, payloads []P, size int) bool {
	if size > maxCopy {
		return false
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.copied > maxCopied || o.closed {
		return false
	}
	appendCopy(o, msg, payloads, size)
	return true
}

// Crowded reports whether copies have piled up.
func (o *Outbox) Crowded() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.copied > maxCopied
}

func appendCopy[P rpcmsg.Payload](o *Outbox, msg []byte, payloads []P, size int) {
	m, need := o.open, record.MarkLen+size
	if m == nil || cap(m.parts[0])-len(m.parts[0]) < need {
		m = newOwnMessage(max(need, copyBuffer))
		o.queue, o.open, o.copied = append(o.queue, m), m, o.copied+len(m.buffer.B)
	}
	mark := record.Mark(size)
	m.parts[0] = rpcmsg.AppendWhole(append(m.parts[0], mark[:]...), msg, payloads)
}

// Lend queues m, as Copy does. It reports false, and Sent is not called, if the outbox
// is closed.
func (o *Outbox) Lend(m *Message) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.closed {
		o.queue, o.open, m.recalled = append(o.queue, m), nil, false
	}
	return !o.closed
}

// Recall makes the outbox let go of m, whose Sent then comes without waiting for the
// peer. A message that has not started is dropped, and the rest of any other is copied.
// That happens on another goroutine, so the caller may hold locks.
func (o *Outbox) Recall(m *Message) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if slices.Contains(o.queue, m) {
		m.recalled = true
		go o.recall(m)
	}
}

func (o *Outbox) recall(m *Message) {
	o.using.Lock()
	o.mu.Lock()
	i := slices.Index(o.queue, m)
	if i >= 0 && !m.recalled {
		i = -1 // It has been written meanwhile, and queued again as another record.
	}
	switch {
	case i < 0:
	case !m.started:
		o.queue = slices.Delete(o.queue, i, i+1)
	default:
		rest, size := m.parts[m.written:], 0
		for _, part := range rest {
			size += len(part)
		}
		own := newOwnMessage(size)
		o.queue[i], o.copied = own, o.copied+size
		o.mu.Unlock() // Those who queue records need not wait for this copy.
		for _, part := range rest {
			own.parts[0] = append(own.parts[0], part...)
		}
		o.mu.Lock()
	}
	o.mu.Unlock()
	o.using.Unlock()
	if i >= 0 {
		m.finish()
	}
}

// Flush writes what is queued, unless another goroutine is about to. It never waits for
// the peer, but may call Sent. If more is set, other goroutines are likely to queue
// records soon, and Flush yields to them once so that all leave together.
func (o *Outbox) Flush(more bool) {
	if state := o.reading.Load(); state == delivering || state == yielding && more {
		if state == yielding {
			o.company.Store(companyReads)
		}
		return
	}
	o.company.Store(companyReads)
	o.flush(more)
}

func (o *Outbox) flush(more bool) {
	o.mu.Lock()
	claimed := len(o.queue) > 0 && !o.writing && o.writer != nil
	o.writing = o.writing || claimed
	o.mu.Unlock()
	if !claimed {
		return
	}
	if more {
		runtime.Gosched()
	}
	for range maxWrites {
		left, full := o.tryWrite()
		if !left {
			return
		}
		if full {
			break
		}
	}
	go o.drain()
}

// tryWrite uses the right to write for one write that does not wait. It reports whether
// anything is left, and otherwise gives that right up. full says that the stream took
// less than it was offered.
func (o *Outbox) tryWrite() (left, full bool) {
	o.using.Lock()
	size, n := o.gather(), 0
	var err error
	if size > 0 {
		n, err = o.writer.TryWrite(o.pieces)
	}
	o.mu.Lock()
	done := o.advance(n)
	left = len(o.queue) > 0 && err == nil
	if left && n < size {
		o.queue[0].started = true // A Writer may have looked at the bytes at which it has stopped.
	}
	o.writing = left || err != nil
	if !left && o.idle != nil {
		close(o.idle)
		o.idle = nil
	}
	o.mu.Unlock()
	o.using.Unlock()
	if err != nil {
		o.failed(err)
	}
	o.finish(done)
	return left, n < size
}

// drainQueue has the right to write until nothing is left. When the stream is full it
// waits by writing a copy of the next few bytes.
func (o *Outbox) drainQueue() {
	for left, full := o.tryWrite(); left; left, full = o.tryWrite() {
		if !full {
			continue
		}
		staging := record.Get(stagingBuffer)
		var err error
		if n := o.Read(staging.B); n > 0 {
			_, err = o.writer.Write(staging.B[:n])
		}
		staging.Release()
		if err != nil {
			o.failed(err)
			return
		}
	}
}

// Read takes the next bytes out of the outbox, and returns how many it has put in p.
// It may call Sent.
func (o *Outbox) Read(p []byte) (n int) {
	o.using.Lock()
	o.gather()
	for _, piece := range o.pieces {
		n += copy(p[n:], piece)
	}
	o.mu.Lock()
	done := o.advance(n)
	o.mu.Unlock()
	o.using.Unlock()
	o.finish(done)
	return n
}

// Empty reports whether no record is queued.
func (o *Outbox) Empty() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return len(o.queue) == 0
}

// gather lists the next bytes in pieces, and returns their number. It needs using.
func (o *Outbox) gather() (size int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.pieces = o.pieces[:0]
	for _, m := range o.queue {
		if m == o.open {
			o.open = nil
		}
		for _, part := range m.parts[m.written:] {
			if len(o.pieces) == maxPieces {
				return size
			}
			o.pieces, size = append(o.pieces, part), size+len(part)
		}
	}
	return size
}

// advance takes n bytes off the queue, and returns the messages that they have ended.
// It needs both locks.
func (o *Outbox) advance(n int) (done []*Message) {
	clear(o.pieces)
	ended := 0
	for n > 0 {
		m := o.queue[ended]
		m.started = true
		part := m.parts[m.written]
		if n < len(part) {
			m.parts[m.written] = part[n:]
			break
		}
		n -= len(part)
		if m.written++; m.written == len(m.parts) {
			ended++
		}
	}
	for _, m := range o.queue[:ended] {
		if m.buffer != nil {
			o.copied -= len(m.buffer.B)
			m.finish()
			continue
		}
		if done == nil {
			done, o.spare = o.spare[:0], nil
		}
		done = append(done, m)
	}
	o.queue = slices.Delete(o.queue, 0, ended)
	return done
}

// finish calls Sent for each of the messages. No lock may be held.
func (o *Outbox) finish(messages []*Message) {
	if len(messages) == 0 {
		return
	}
	rest, returned := messages, false
	defer func() {
		if !returned { // A Sent has run the application's code, which has ended the goroutine.
			go o.finish(rest)
			o.mu.Lock()
			failed := o.failed
			o.mu.Unlock()
			if failed != nil {
				failed(contain.ErrGoexit)
			}
		}
	}()
	for len(rest) > 0 {
		m := rest[0]
		rest[0], rest = nil, rest[1:]
		m.finish()
	}
	returned = true
	o.mu.Lock()
	o.spare = messages
	o.mu.Unlock()
}

// Idle returns a channel that is closed once the stream has taken all that is queued.
// It may be called only once.
func (o *Outbox) Idle() <-chan struct{} {
	idle := make(chan struct{})
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.queue) == 0 && !o.writing {
		close(idle)
	} else {
		o.idle = idle
	}
	return idle
}

// Close drops what is queued, and takes no more. It does not block, and the Sent of
// what it drops is called on another goroutine, so the caller may hold locks.
func (o *Outbox) Close() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.closed && len(o.queue) > 0 {
		go o.drop()
	}
	o.closed = true
}

func (o *Outbox) drop() {
	o.using.Lock()
	o.mu.Lock()
	dropped := o.queue
	o.queue, o.open = nil, nil
	o.mu.Unlock()
	o.using.Unlock()
	o.finish(dropped)
}
