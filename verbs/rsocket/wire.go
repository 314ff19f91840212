package rsocket

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
)

// A message is the unit of the stream protocol: an operation in the top three
// bits, and a value.
type message uint32

const (
	opData    message = 0 << 29 // the value counts the bytes that were written to the ring
	opCredits message = 4 << 29 // the value is the new credit limit; a target may have been written
	opControl message = 7 << 29
	opMask    message = 7 << 29

	msgDisconnect = opControl
	msgShutdown   = opControl | 2 // the sender will write no more

	messageSize = 4
)

func (m message) value() int { return int(m &^ opMask) }

// A target is a range of the peer's memory that may be written.
type target struct {
	addr   uint64
	key    uint32
	length uint32
}

const targetSize = 16

func parseTarget(b []byte, order binary.ByteOrder) target {
	return target{order.Uint64(b), order.Uint32(b[8:]), order.Uint32(b[12:])}
}

func (t target) append(b []byte, order binary.AppendByteOrder) []byte {
	return order.AppendUint32(order.AppendUint32(order.AppendUint64(b, t.addr), t.key), t.length)
}

// A hello is the private data that opens a stream.
type hello struct {
	bigEndian bool   // how the sender reads its list of targets
	credits   uint16 // data messages that the sender can hold
	list      target // where the sender keeps targets; the length counts entries
	first     target // the first half of the sender's ring
}

const (
	helloSize     = 40
	helloVersion  = 1
	flagBigEndian = 1

	// listEntries is the number of targets that a sender alternates between.
	listEntries = 2
)

var hostBigEndian = binary.NativeEndian.Uint16([]byte{0, 1}) == 1

func parseHello(b []byte) (hello, error) {
	if len(b) < helloSize || b[0] != helloVersion {
		return hello{}, errors.New("the peer is not an rsocket of version 1")
	}
	h := hello{
		bigEndian: b[1]&flagBigEndian != 0,
		credits:   binary.BigEndian.Uint16(b[2:]),
		list:      parseTarget(b[8:], binary.BigEndian),
		first:     parseTarget(b[24:], binary.BigEndian),
	}
	if h.credits == 0 || h.list.length == 0 || h.first.length == 0 {
		return hello{}, fmt.Errorf("the peer offers %d credits, %d targets and %d bytes, and none may be zero",
			h.credits, h.list.length, h.first.length)
	}
	return h, nil
}

func (h hello) append(b []byte) []byte {
	var flags byte
	if h.bigEndian {
		flags = flagBigEndian
	}
	b = binary.BigEndian.AppendUint16(append(b, helloVersion, flags), h.credits)
	b = append(b, 0, 0, 0, 0) // reserved, and no room for riomap
	return h.first.append(h.list.append(b, binary.BigEndian), binary.BigEndian)
}

// A udpHeader leads a datagram that goes by UDP, and names the sender's queue pair.
type udpHeader struct {
	control bool // an answer, with no payload
	qpn     uint32
	addr    netip.Addr
}

const (
	udpTag       = 0x55555555
	udpOpControl = 7
	udpFixed     = 12 // bytes in front of the address
)

func ipVersion(a netip.Addr) byte {
	if a.Is4() {
		return 4
	}
	return 6
}

func udpHeaderSize(a netip.Addr) int { return udpFixed + a.BitLen()/8 }

func parseUDP(b []byte) (h udpHeader, payload []byte, ok bool) {
	if len(b) < udpFixed || binary.BigEndian.Uint32(b) != udpTag {
		return h, nil, false
	}
	version, op, size := b[4], b[5], int(b[6])
	if size < udpFixed || size > len(b) || op != 0 && op != udpOpControl {
		return h, nil, false
	}
	h.control, h.qpn = op == udpOpControl, binary.BigEndian.Uint32(b[8:])&(1<<24-1)
	h.addr, ok = netip.AddrFromSlice(b[udpFixed:size])
	return h, b[size:], ok && version == ipVersion(h.addr)
}

func (h udpHeader) append(b []byte) []byte {
	var op byte
	if h.control {
		op = udpOpControl
	}
	b = append(binary.BigEndian.AppendUint32(b, udpTag), ipVersion(h.addr), op, byte(udpHeaderSize(h.addr)), 0)
	return append(binary.BigEndian.AppendUint32(b, h.qpn), h.addr.AsSlice()...)
}

// The header of a datagram that goes by the queue pair is the sender's UDP
// address, with room for a flow label in front of an IPv6 one.
const (
	udHeaderSize4 = 8
	udHeaderSize6 = 24
)

func parseUD(b []byte) (from netip.AddrPort, payload []byte, ok bool) {
	var addr netip.Addr
	switch {
	case len(b) >= udHeaderSize4 && b[0] == 4 && b[1] == udHeaderSize4:
		addr = netip.AddrFrom4([4]byte(b[4:]))
	case len(b) >= udHeaderSize6 && b[0] == 6 && b[1] == udHeaderSize6:
		addr = netip.AddrFrom16([16]byte(b[8:]))
	default:
		return from, nil, false
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(b[2:])), b[b[1]:], true
}

func appendUD(b []byte, from netip.AddrPort) []byte {
	if from.Addr().Is4() {
		b = binary.BigEndian.AppendUint16(append(b, 4, udHeaderSize4), from.Port())
	} else {
		b = append(binary.BigEndian.AppendUint16(append(b, 6, udHeaderSize6), from.Port()), 0, 0, 0, 0)
	}
	return append(b, from.Addr().AsSlice()...)
}
