package rsocket

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
)

const (
	qkey = 0x01234567

	// packetSize is librdmacm's buffer, which holds a datagram and its header.
	packetSize = 2048

	packetSends, packetReceives = 64, 256
	maxQueued                   = 512 // datagrams that wait for ReadFrom

	// A peer's queue pair is forgotten after peerLife, in case the peer has
	// restarted, or to keep to maxPeers. The next datagram then goes by UDP.
	peerLife = 30 * time.Second
	maxPeers = 4096
)

// A packetConn is a datagram socket: a UDP socket, on which peers learn each
// other's queue pairs, and the queue pair that then carries their datagrams.
type packetConn struct {
	monitor
	udp      *net.UDPConn
	qp       verbs.DatagramQP
	provider verbs.Provider
	local    netip.AddrPort
	mtu      int
	udHeader []byte
	memory   []byte // packetSize for each send, then for each Receive
	reading  sync.WaitGroup

	onReceive, onSent func(*verbs.WC)

	peers       map[netip.AddrPort]knownPeer
	sends       int
	idle        []uint32 // send buffers
	queue       [maxQueued]datagram
	head, count int
	err         error // why the socket no longer works
}

type knownPeer struct {
	qpn   uint32
	since time.Time
}

type datagram struct {
	from netip.AddrPort
	data []byte
}

// ListenPacket opens a datagram socket on addr, which is "host:port" for one
// local address and not a wildcard. It also takes that UDP port. p must be a
// [verbs.DatagramProvider], or the error matches [errors.ErrUnsupported]. ctx
// bounds only this call.
//
// Addresses are [*net.UDPAddr]. A datagram holds up to 2032 bytes, or 2020 on
// IPv6. As with UDP, it may be lost or overtaken.
func ListenPacket(ctx context.Context, p verbs.Provider, addr string) (net.PacketConn, error) {
	dp, ok := p.(verbs.DatagramProvider)
	if !ok {
		return nil, opError("listen", nil, nil, fmt.Errorf("%w: provider %s has no datagrams", errors.ErrUnsupported, p.Name()))
	}
	udp, err := new(net.ListenConfig).ListenPacket(ctx, "udp", addr)
	if err != nil {
		return nil, err
	}
	c := &packetConn{udp: udp.(*net.UDPConn), provider: p, peers: make(map[netip.AddrPort]knownPeer)}
	c.changed.L, c.onReceive, c.onSent = &c.mu, c.received, c.sent
	if err := c.open(ctx, dp); err != nil {
		c.release()
		return nil, opError("listen", nil, udp.LocalAddr(), err)
	}
	c.reading.Go(c.readUDP)
	return c, nil
}

func unmap(a netip.AddrPort) netip.AddrPort { return netip.AddrPortFrom(a.Addr().Unmap(), a.Port()) }

func (c *packetConn) open(ctx context.Context, p verbs.DatagramProvider) error {
	c.local = unmap(c.udp.LocalAddr().(*net.UDPAddr).AddrPort())
	if c.local.Addr().IsUnspecified() {
		return errors.New("a datagram socket needs one local address, not a wildcard")
	}
	qp, err := p.OpenDatagram(ctx, c.local.Addr(), qkey, verbs.QPConfig{SendDepth: packetSends, RecvDepth: packetReceives})
	if err != nil {
		return err
	}
	info := qp.Info()
	c.qp, c.provider, c.mtu, c.udHeader = qp, info.Provider, info.MTU, appendUD(nil, c.local)
	c.sends = min(info.Caps.SendDepth, packetSends)
	buffers := c.sends + min(info.Caps.RecvDepth, packetReceives)
	if c.memory, err = c.provider.Alloc(buffers * packetSize); err != nil {
		return err
	}
	for slot := range uint32(buffers) {
		if int(slot) < c.sends {
			c.idle = append(c.idle, slot)
		} else if err := c.postRecv(slot); err != nil {
			return err
		}
	}
	return nil
}

func (c *packetConn) buffer(slot uint32) []byte {
	return c.memory[slot*packetSize:][:packetSize:packetSize]
}

func (c *packetConn) postRecv(slot uint32) error {
	_, err := c.qp.PostRecv(&verbs.RecvWR{CID: verbs.CID{Completion: slot}, Done: c.onReceive, Buf: c.buffer(slot)})
	return err
}

func (c *packetConn) LocalAddr() net.Addr { return c.udp.LocalAddr() }

func (c *packetConn) ReadFrom(p []byte) (int, net.Addr, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.await(&c.readDeadline, func() bool { return c.count > 0 || c.err != nil })
	if err == nil && c.count == 0 {
		err = c.err
	}
	if err != nil {
		return 0, nil, opError("read", c.LocalAddr(), nil, err)
	}
	d := &c.queue[c.head]
	c.head, c.count = (c.head+1)%maxQueued, c.count-1
	return copy(p, d.data), net.UDPAddrFromAddrPort(d.from), nil
}

func (c *packetConn) WriteTo(p []byte, addr net.Addr) (int, error) {
	if err := c.writeTo(p, addr); err != nil {
		return 0, opError("write", c.LocalAddr(), addr, err)
	}
	return len(p), nil
}

func (c *packetConn) writeTo(p []byte, addr net.Addr) error {
	udpAddr, _ := addr.(*net.UDPAddr)
	to := unmap(udpAddr.AddrPort())
	if !to.IsValid() || to.Addr().Is4() != c.local.Addr().Is4() {
		return fmt.Errorf("%w: the address must be a *net.UDPAddr of the socket's IP version", syscall.EINVAL)
	}
	if limit := packetSize - udpHeaderSize(c.local.Addr()); len(p) > limit {
		return fmt.Errorf("%w: %d bytes, and the limit is %d", syscall.EMSGSIZE, len(p), limit)
	}
	switch posted, err := c.post(p, to); {
	case err != nil:
		return err
	case !posted:
		return c.writeUDP(false, p, to)
	}
	c.qp.Flush(false)
	return nil
}

// post sends p by the queue pair, if the peer's is known and p fits a packet.
func (c *packetConn) post(p []byte, to netip.AddrPort) (bool, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.await(&c.writeDeadline, func() bool { return len(c.idle) > 0 }); err != nil {
		return false, err
	}
	peer, known := c.peers[to]
	if c.err != nil || !known || time.Since(peer.since) > peerLife || len(c.udHeader)+len(p) > c.mtu {
		return false, c.err
	}
	slot := c.idle[len(c.idle)-1]
	_, err := c.qp.PostSend(&verbs.SendWR{
		Op: verbs.OpSend, Flags: verbs.Signaled | verbs.Deferred, CID: verbs.CID{Completion: slot}, Done: c.onSent,
		SGL: [][]byte{append(append(c.buffer(slot)[:0], c.udHeader...), p...)},
		To:  &verbs.Destination{Addr: to.Addr(), QPN: peer.qpn, QKey: qkey},
	})
	if err == nil {
		c.idle = c.idle[:len(c.idle)-1]
	}
	return err == nil, err
}

func (c *packetConn) writeUDP(control bool, p []byte, to netip.AddrPort) error {
	header := udpHeader{control: control, qpn: c.qp.Local().QPN, addr: c.local.Addr()}
	_, err := c.udp.WriteToUDPAddrPort(append(header.append(nil), p...), to)
	return err
}

func (c *packetConn) sent(wc *verbs.WC) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.idle = append(c.idle, wc.CID.Completion)
	c.changed.Broadcast()
}

func (c *packetConn) received(wc *verbs.WC) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if wc.Status != verbs.StatusSuccess {
		c.fail(fmt.Errorf("the queue pair failed with %v", wc.Status))
		return
	}
	slot := wc.CID.Completion
	from, payload, ok := parseUD(c.buffer(slot)[:wc.Len])
	if ok && from.Addr() == wc.From.Addr.WithZone("") {
		c.enqueue(netip.AddrPortFrom(wc.From.Addr, from.Port()), payload)
	}
	if err := c.postRecv(slot); err != nil {
		c.fail(err)
	}
}

func (c *packetConn) fail(err error) {
	if c.err == nil {
		c.err = err
	}
	c.changed.Broadcast()
}

func (c *packetConn) enqueue(from netip.AddrPort, payload []byte) {
	if c.count < maxQueued {
		d := &c.queue[(c.head+c.count)%maxQueued]
		d.from, d.data = from, append(d.data[:0], payload...)
		c.count++
		c.changed.Broadcast()
	}
}

func (c *packetConn) readUDP() {
	buf := make([]byte, 1<<16) // Windows fails a read that a datagram does not fit
	for {
		n, from, err := c.udp.ReadFromUDPAddrPort(buf)
		if err != nil {
			c.mu.Lock()
			c.fail(err)
			c.mu.Unlock()
			return
		}
		header, payload, ok := parseUDP(buf[:n])
		if !ok || n > packetSize {
			continue
		}
		from = unmap(from)
		if !header.control {
			_ = c.writeUDP(true, nil, from) // if it is lost, the peer keeps to UDP and is answered again
		}
		c.mu.Lock()
		c.learn(from, header.qpn)
		if !header.control {
			c.enqueue(from, payload)
		}
		c.mu.Unlock()
	}
}

func (c *packetConn) learn(addr netip.AddrPort, qpn uint32) {
	if _, known := c.peers[addr]; !known && len(c.peers) == maxPeers {
		for victim := range c.peers {
			delete(c.peers, victim)
			break
		}
	}
	c.peers[addr] = knownPeer{qpn, time.Now()}
}

func (c *packetConn) Close() error {
	c.mu.Lock()
	if !c.beginClose() {
		c.mu.Unlock()
		return opError("close", c.LocalAddr(), nil, net.ErrClosed)
	}
	c.linger(time.Second, func() bool { return len(c.idle) == c.sends })
	c.mu.Unlock()
	c.release()
	return nil
}

func (c *packetConn) release() {
	c.udp.Close()
	c.reading.Wait()
	if c.qp != nil {
		c.qp.Close()
	}
	if c.memory != nil {
		c.provider.Free(c.memory)
	}
}
