package rsocket

import (
	"encoding/binary"
	"errors"

	"github.com/xprtrdma/xprtrdma/verbs"
)

const (
	// maxTransfer is the most bytes in one message.
	maxTransfer = 64 << 10

	// scratchSize is what a message in flight needs besides its data.
	scratchSize = targetSize + messageSize
)

// outbound is the sending half of a stream.
type outbound struct {
	buf                []byte // a ring that holds data until its Write completes
	written, delivered uint64 // bytes

	scratch           []byte
	slots             int // messages that may be in flight
	posted, completed uint64
	unflushed         bool
	write, send       verbs.SendWR
	sgl               [2][]byte

	sent, limit uint16 // data messages; the sender stops when they are equal

	list    []byte // where the peer writes targets
	targets [listEntries]struct {
		target
		last uint16 // the value of sent when it was used up
	}
	current, next int // the target to write to, and the one that the peer renews next
}

func (o *outbound) inFlight() int { return int(o.posted - o.completed) }

// credit takes in a credit update from a peer that can hold window messages.
//
// The update does not say whether a target came with it, and looking at the
// list too early could catch one half written. But the peer renews a target
// just when it has consumed all that went there, and the limit shows that.
func (o *outbound) credit(limit, window uint16) {
	o.limit = limit
	unconsumed := o.sent - (limit - window)
	t := &o.targets[o.next]
	if t.length > 0 || unconsumed > o.sent-t.last {
		return
	}
	entry := o.list[o.next*targetSize:][:targetSize]
	if t.target = parseTarget(entry, binary.NativeEndian); t.length > 0 {
		clear(entry)
		o.next = (o.next + 1) % listEntries
	}
}

// room returns how many bytes the next message may carry.
func (c *conn) room() int {
	o := &c.out
	// librdmacm posts no spare Receives, and iWARP cannot wait for one. So a few
	// credits are left for the messages that do not count.
	reserve := min(spareReceives, c.peer.credits/4)
	if o.inFlight() == o.slots || o.limit-o.sent <= reserve {
		return 0
	}
	free, contiguous := sendBufferSize-(o.written-o.delivered), sendBufferSize-o.written%sendBufferSize
	return int(min(maxTransfer, free, contiguous, uint64(o.targets[o.current].length)))
}

// sendData sends p, which must fit in room.
func (c *conn) sendData(p []byte) error {
	o := &c.out
	data := o.buf[o.written%sendBufferSize:][:len(p)]
	copy(data, p)
	t := &o.targets[o.current]
	if err := c.post(opData|message(len(p)), data, t.target); err != nil {
		return err
	}
	o.written += uint64(len(p))
	o.sent++
	t.addr += uint64(len(p))
	if t.length -= uint32(len(p)); t.length == 0 {
		t.last, o.current = o.sent, (o.current+1)%listEntries
	}
	return nil
}

// pump sends the control messages that are due, as far as there is room.
func (c *conn) pump() {
	for c.out.inFlight() < c.out.slots && !c.down && !c.finished {
		m, entry, to := c.farewell, []byte(nil), target{}
		if m != 0 {
			c.farewell, c.finished = 0, m == msgDisconnect
		} else if m, entry, to = c.creditUpdate(); m == 0 {
			return
		}
		if c.post(m, entry, to) != nil {
			return
		}
	}
}

// creditUpdate returns the update that is due, or 0, and what to write with it.
func (c *conn) creditUpdate() (m message, entry []byte, to target) {
	if c.readErr != nil {
		return 0, nil, to
	}
	m, offer, turn, due := c.in.renew()
	if !due || offer.length == 0 {
		return m, nil, to
	}
	var order binary.AppendByteOrder = binary.LittleEndian
	if c.peer.bigEndian {
		order = binary.BigEndian
	}
	to = c.peer.list
	to.addr += turn % uint64(to.length) * targetSize
	return m, offer.append(c.out.nextScratch()[:0], order), to
}

func (o *outbound) nextScratch() []byte {
	return o.scratch[o.posted%uint64(o.slots)*scratchSize:][:scratchSize]
}

// post writes data, which may be empty, to the peer's memory and sends m behind
// it. There must be a free slot. An error has ended the connection.
func (c *conn) post(m message, data []byte, to target) error {
	o := &c.out
	o.sgl[0] = data
	o.write = verbs.SendWR{Op: verbs.OpWriteWithImm, Imm: uint32(m), RemoteKey: to.key, RemoteAddr: to.addr, SGL: o.sgl[:min(len(data), 1)]}
	first, last := &o.write, &o.write
	if c.bySend {
		o.sgl[1] = binary.NativeEndian.AppendUint32(o.nextScratch()[targetSize:targetSize], uint32(m))
		o.send = verbs.SendWR{Op: verbs.OpSend, SGL: o.sgl[1:]}
		o.write.Op, o.write.Next, last = verbs.OpWrite, &o.send, &o.send
		if len(data) == 0 {
			first = last
		}
	}
	first.Flags |= verbs.Deferred
	last.Flags |= verbs.Signaled
	last.CID.Completion, last.Done = uint32(m), c.onSent
	if _, err := c.qp.PostSend(first); err != nil {
		c.fail(err)
		return err
	}
	o.posted++
	o.unflushed = true
	return nil
}

// sent handles a send completion, whose ID is its message.
func (c *conn) sent(wc *verbs.WC) {
	c.mu.Lock()
	defer c.unlock()
	c.out.completed++
	if wc.Status != verbs.StatusSuccess {
		c.fail(errors.New(wc.Status.String()))
		return
	}
	if m := message(wc.CID.Completion); m&opMask == opData {
		c.out.delivered += uint64(m.value())
	}
	c.pump()
	c.changed.Broadcast()
}
