package wire

import (
	"hash/crc32"
	"math/rand/v2"
	"testing"
)

func TestContinue(t *testing.T) {
	var s Summer
	random, data := rand.NewChaCha8([32]byte{}), make([]byte, MaxPacket+32)
	_, _ = random.Read(data)
	t.Log("folding:", canFold)
	for n := range MaxPacket + 1 {
		sum, p := uint32(random.Uint64()), data[n%31:][:n]
		if got, want := s.Continue(sum, p), crc32.Update(sum, crc32.IEEETable, p); got != want {
			t.Fatalf("%d bytes: got %#x, want %#x", n, got, want)
		}
	}
}

func BenchmarkContinue(b *testing.B) {
	var s Summer
	p := make([]byte, 4096)
	b.SetBytes(int64(len(p)))
	for b.Loop() {
		s.Continue(0, p)
	}
}
