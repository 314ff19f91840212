package wire

import (
	"encoding/binary"
	"hash/crc32"
	"math/bits"
	"net/netip"
	"sync"
)

// Port is the UDP port to which every RoCEv2 packet goes, replies included.
const Port = 4791

// maxHead is the most bytes that Begin takes.
const maxHead = 320

// lead is the number of zeros that a Summer keeps before its pseudo-header.
const lead = 32

// A Summer computes the ICRCs of packets on one path at a time. It belongs to
// one goroutine.
//
// The sum covers eight bytes of ones, the IP and UDP headers and the packet.
// The first four bytes only clear the CRC's register, and a clear register
// ignores zeros. So a Summer puts zeros in their place, as many as make a
// length that package crc32 handles with vector instructions alone.
type Summer struct {
	src netip.AddrPort
	dst netip.Addr
	bth int // where the pseudo-header ends in buf
	buf [lead + 4 + 40 + 8 + maxHead]byte

	folded [foldedLen + foldBlock]byte // what fold made, and the bytes that it left
}

// SetPath names the sender and the receiver, which are of one address family.
func (s *Summer) SetPath(src netip.AddrPort, dst netip.Addr) {
	if src == s.src && dst == s.dst {
		return
	}
	s.src, s.dst = src, dst
	from, to := src.Addr().As16(), dst.As16()
	b := append(s.buf[:lead], 0xff, 0xff, 0xff, 0xff)
	if dst.Is4() {
		b = append(b, 0x45, 0xff, 0, 0, 0, 0, 0x40, 0, 0xff, 17, 0xff, 0xff)
		b = append(append(b, from[12:]...), to[12:]...)
	} else {
		b = append(b, 0x6f, 0xff, 0xff, 0xff, 0, 0, 17, 0xff)
		b = append(append(b, from[:]...), to[:]...)
	}
	b = be.AppendUint16(be.AppendUint16(b, src.Port()), Port)
	s.bth = len(append(b, 0, 0, 0xff, 0xff))
}

// Begin sums the head of a packet, which is at least its BTH. size is that of
// the whole UDP payload, and id the IPv4 identification that it will carry.
func (s *Summer) Begin(head []byte, size int, id uint16) uint32 {
	const ip = lead + 4
	if s.dst.Is4() {
		be.PutUint32(s.buf[ip+2:], uint32(20+8+size)<<16|uint32(id))
	} else {
		be.PutUint16(s.buf[ip+4:], uint16(8+size))
	}
	be.PutUint16(s.buf[s.bth-4:], uint16(8+size))
	end := s.bth + copy(s.buf[s.bth:], head)
	s.buf[s.bth+4] = 0xff
	return crc32.Update(^uint32(0), crc32.IEEETable, s.buf[end-max(64, (end-lead+15)&^15):end])
}

const (
	foldBlock = 128
	foldedLen = 64
	minFold   = 512 // below which folding saves nothing
)

// Continue adds the next bytes of a packet to its sum.
func (s *Summer) Continue(sum uint32, p []byte) uint32 {
	if canFold && len(p) >= minFold {
		whole := len(p) &^ (foldBlock - 1)
		fold((*[foldedLen]byte)(s.folded[:]), ^sum, p[:whole])
		sum, p = ^uint32(0), append(s.folded[:foldedLen], p[whole:]...)
	}
	return crc32.Update(sum, crc32.IEEETable, p)
}

// AppendICRC ends a packet with its sum.
func AppendICRC(b []byte, sum uint32) []byte { return binary.LittleEndian.AppendUint32(b, sum) }

// Check verifies the ICRC of a packet that Parse has accepted.
//
// A socket does not show the IPv4 identification, which the sum covers. Check
// tries guess, and otherwise works out the one identification that would make
// the sum right. That leaves 16 bits of the check, or more for a caller that
// knows which values the sender uses. IPv6 is checked in full.
func (s *Summer) Check(packet []byte, guess uint16) (id uint16, ok bool) {
	body := packet[:len(packet)-ICRCLen]
	var sum uint32
	if len(body) <= maxHead {
		sum = s.Begin(body, len(packet), guess)
	} else {
		head := 16 + len(body)%16
		sum = s.Continue(s.Begin(body[:head], len(packet), guess), body[head:])
	}
	diff := sum ^ binary.LittleEndian.Uint32(packet[len(body):])
	switch {
	case !s.dst.Is4():
		return 0, diff == 0
	case diff == 0:
		return guess, true
	}
	diff = multiply(diff, rewinds()[(afterID+len(body))/4])
	return guess ^ bits.ReverseBytes16(uint16(diff)), diff>>16 == 0
}

// afterID counts the bytes from the IPv4 identification to the BTH.
const afterID = 16 + 8

// rewinds holds at index n the factor that runs the register back by n words.
var rewinds = sync.OnceValue(func() []uint32 {
	table := make([]uint32, (afterID+MaxPacket)/4)
	v := uint32(1 << 31)
	for i := range table {
		table[i] = v
		for range 32 {
			top := v >> 31
			v = (v^crc32.IEEE&-top)<<1 | top
		}
	}
	return table
})

// multiply returns a times b modulo the CRC's polynomial, bit 31 being x⁰.
func multiply(a, b uint32) (product uint32) {
	for ; a != 0; a <<= 1 {
		product ^= b & -(a >> 31)
		b = b>>1 ^ crc32.IEEE&-(b&1)
	}
	return product
}
