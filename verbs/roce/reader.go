package roce

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"runtime"
	"slices"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/packetio"
	"github.com/xprtrdma/xprtrdma/internal/spin"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

// An endpoint is a queue pair as the reader sees it. Its methods take its lock.
type endpoint interface {
	// receive handles a packet. It returns true for the endpoint's first packet
	// in the reader's batch, and the reader must then call endBatch.
	receive(*arrival) (first bool)

	// endBatch runs the handlers and sends what is due.
	endBatch(*reader)

	Disconnect(cause error)
}

// An arrival is a packet whose ICRC has been checked.
type arrival struct {
	wire.Packet
	payload []byte
	from    netip.Addr
	port    uint16        // the UDP port that it came from
	marked  bool          // it has a congestion mark
	id      uint16        // the IPv4 identification that its ICRC implies
	number  uint32        // counts the socket's packets
	at      time.Duration // when its batch was read
}

// A reader is the state of the goroutine that reads a NIC's socket.
type reader struct {
	*nic
	summer  wire.Summer
	packet  arrival
	lastQPN uint32
	last    endpoint   // the one numbered lastQPN, within a batch
	touched []endpoint // those that have begun a batch
	owing   []*qp      // those that hold back an ACK
	alone   bool       // only handlers post on this batch's connections; see spin.Policy.Alone
}

func (n *nic) read(noPolling bool) {
	(&reader{nic: n}).run(noPolling)
}

func (r *reader) run(noPolling bool) {
	n, stopped := r.nic, false
	defer func() {
		if stopped {
			close(n.done)
		} else { // a handler has ended the goroutine
			go r.run(noPolling)
		}
	}()
	r.finish() // the batch that was cut short, if any; ending one twice does no harm
	policy := &spin.Policy{Off: noPolling}
	again := policy.Again
	for {
		datagrams, err := n.socket.Read(again)
		policy.Got()
		if err != nil {
			n.shutDown(fmt.Errorf("the socket on %v: %w", n.addr, err))
			stopped = true
			return
		}
		r.packet.at = n.now()
		for i := range datagrams {
			r.split(&datagrams[i])
		}
		r.finish()
		policy.Alone = r.alone
	}
}

// split checks and dispatches each packet of d.
func (r *reader) split(d *packetio.Datagram) {
	if d.Err != nil {
		r.undeliverable(d)
		return
	}
	r.summer.SetPath(d.Peer, r.addr)
	p := &r.packet
	p.from, p.port, p.marked = d.Peer.Addr(), d.Peer.Port(), d.Marked
	guess := uint16(0) // of the IPv4 ID, which rises by one within a GSO message
	for rest := d.Data; len(rest) > 0 && d.Segment > 0; guess++ {
		b := rest[:min(d.Segment, len(rest))]
		rest = rest[len(b):]
		var ok bool
		if p.payload, ok = p.Parse(b); !ok {
			continue
		}
		if p.id, ok = r.summer.Check(b, guess); ok {
			guess = p.id
			p.number++
			r.dispatch(p)
		}
	}
}

func (r *reader) dispatch(p *arrival) {
	if p.QPN == wire.CMQPN {
		var m wire.Message
		if p.Op == wire.DatagramSend && p.Key == wire.CMQKey && m.Parse(p.payload) {
			r.handleCM(p.from, &m)
		}
		return
	}
	if r.last == nil || p.QPN != r.lastQPN {
		r.mu.Lock()
		r.lastQPN, r.last = p.QPN, r.endpoints[p.QPN]
		r.mu.Unlock()
	}
	if r.last != nil && r.last.receive(p) {
		r.touched = append(r.touched, r.last)
	}
}

// finish ends the batch on each endpoint that had a packet in it.
func (r *reader) finish() {
	r.alone = true
	for _, e := range r.touched {
		e.endBatch(r)
	}
	clear(r.touched)
	r.touched, r.last = r.touched[:0], nil
	if len(r.owing) == 0 {
		return
	}
	// The handlers may have woken goroutines that are about to post. An ACK
	// that leaves with their packets saves a system call at each end.
	if !r.alone {
		runtime.Gosched()
	}
	for _, q := range r.owing {
		q.releaseACK()
	}
	clear(r.owing)
	r.owing = r.owing[:0]
}

// undeliverable passes an ICMP error to the sender of the packet that it quotes.
func (n *nic) undeliverable(d *packetio.Datagram) {
	peer := d.Peer.Addr()
	if id, ok := wire.QuotedID(d.Data); ok {
		if p := n.party(id, peer); p != nil {
			p.undeliverable(d.Err)
		}
		return
	}
	qpn, ok := wire.QuotedQPN(d.Data)
	if !ok || !errors.Is(d.Err, syscall.ECONNREFUSED) {
		return
	}
	n.mu.Lock()
	sender := n.senders[remoteQP{peer, qpn}]
	n.mu.Unlock()
	if sender != nil {
		sender.undeliverable(d.Err)
	}
}

// shutDown ends whatever is left on a NIC that can no longer receive.
func (n *nic) shutDown(cause error) {
	n.mu.Lock()
	n.err = cause
	listeners := slices.Collect(maps.Values(n.listeners))
	endpoints := slices.Collect(maps.Values(n.endpoints))
	parties := slices.Collect(maps.Values(n.parties))
	n.mu.Unlock()
	for _, l := range listeners {
		l.queue.Fail(cause)
	}
	for _, e := range endpoints {
		e.Disconnect(fmt.Errorf("roce: %w", cause))
	}
	for _, p := range parties {
		p.undeliverable(cause)
	}
}
