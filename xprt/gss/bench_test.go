package gss_test

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hmac"
	"crypto/sha1"
	"crypto/sha512"
	"fmt"
	"hash"
	"testing"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
)

// benchCalls runs both ends in this process, over iwarp on loopback. Service 0 is no
// RPCSEC_GSS at all.
func benchCalls(b *testing.B, enctype int32, service gss.Service, procedure uint32, size, depth int) {
	s := newSite(b, enctype)
	var handler xprt.Handler = new(testprog.Handler)
	if service != 0 {
		s.server.Load().Handler, handler = handler, s.server.Load()
	}
	var c xprt.RoundTripper = dialRDMA(b, iwarp.New(nil), handler, xprt.Telemetry{})
	if service != 0 {
		c = s.client(b, c, "alice", service)
	}
	echo(b, c)
	b.SetBytes(int64(size))
	b.SetParallelism(depth)
	b.ReportAllocs()
	b.ResetTimer()
	b.RunParallel(func(pb *testing.PB) {
		call := testprog.NewCall(procedure, size)
		for pb.Next() {
			reply := must(c.RoundTrip(context.Background(), call.Prepare(c.NextXID())))
			must(0, call.Check(reply))
			reply.Release()
		}
	})
}

// BenchmarkSmall has 16 calls in flight for each core.
func BenchmarkSmall(b *testing.B) {
	b.Run("plain", func(b *testing.B) { benchCalls(b, 18, 0, testprog.Null, 0, 16) })
	for _, enctype := range []int32{18, 20} {
		for _, service := range services {
			b.Run(fmt.Sprint(service, "/", enctype), func(b *testing.B) { benchCalls(b, enctype, service, testprog.Null, 0, 16) })
		}
	}
}

// BenchmarkMiB sets reads and writes of 1 MiB beside "ciphers": the same cores doing
// nothing but both ends' cryptography, with the standard library.
func BenchmarkMiB(b *testing.B) {
	b.Run("plain/read", func(b *testing.B) { benchCalls(b, 18, 0, testprog.Source, 1<<20, 2) })
	b.Run("plain/write", func(b *testing.B) { benchCalls(b, 18, 0, testprog.Sink, 1<<20, 2) })
	for _, enctype := range []int32{18, 20} {
		newHash := map[int32]func() hash.Hash{18: sha1.New, 20: sha512.New384}[enctype]
		for _, service := range services[1:] {
			name := fmt.Sprint(service, "/", enctype)
			b.Run(name+"/ciphers", func(b *testing.B) { benchCiphers(b, newHash, service == gss.Privacy) })
			b.Run(name+"/read", func(b *testing.B) { benchCalls(b, enctype, service, testprog.Source, 1<<20, 2) })
			b.Run(name+"/write", func(b *testing.B) { benchCalls(b, enctype, service, testprog.Sink, 1<<20, 2) })
		}
	}
}

func benchCiphers(b *testing.B, newHash func() hash.Hash, encrypt bool) {
	b.SetBytes(1 << 20)
	b.RunParallel(func(pb *testing.PB) {
		data, key := make([]byte, 1<<20), make([]byte, 32)
		mac, block := hmac.New(newHash, key), must(aes.NewCipher(key))
		ends := []cipher.BlockMode{cipher.NewCBCEncrypter(block, key[:16]), cipher.NewCBCDecrypter(block, key[:16])}
		for pb.Next() {
			for _, end := range ends {
				mac.Reset()
				mac.Write(data)
				mac.Sum(key[:0:0])
				if encrypt {
					end.CryptBlocks(data, data)
				}
			}
		}
	})
}
