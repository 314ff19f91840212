package wire

import "golang.org/x/sys/cpu"

// canFold says that fold works here, and that package crc32 would be half as
// fast: that uses wide carry-less multiplication only with AVX-512.
var canFold = cpu.X86.HasAVX2 && !cpu.X86.HasAVX512VPCLMULQDQ && hasVPCLMULQDQ()

// foldFactors move the two halves of a 16-byte lane forward by 1024 bits, and
// then by 512.
var foldFactors = [4]uint64{factor(1024 + 32), factor(1024 - 32), factor(512 + 32), factor(512 - 32)}

// factor returns xⁿ modulo the polynomial, in the form that multiplies
// bit-reversed data.
func factor(n int) uint64 {
	const x = 1 << 30
	v := uint32(1 << 31)
	for range n {
		v = multiply(x, v)
	}
	return uint64(v) << 1
}

func hasVPCLMULQDQ() bool

// fold reduces p, which is one or more whole foldBlocks, to bytes that take a
// clear CRC register to where p takes register.
func fold(to *[foldedLen]byte, register uint32, p []byte) { foldBy(to, register, p, &foldFactors) }

//go:noescape
func foldBy(to *[foldedLen]byte, register uint32, p []byte, factors *[4]uint64)
