package verbstest

import (
	"encoding/binary"

	"github.com/xprtrdma/xprtrdma/verbs"
)

var atomicCases = []testCase{
	{"Atomic/CompareSwap", testCompareSwap},
	{"Atomic/FetchAdd", testFetchAdd},
}

var native = binary.NativeEndian

func testCompareSwap(e *env) {
	client, server := e.connect()
	client.need(verbs.OpCompareSwap)
	const first, second, third = 0x0102030405060708, 0xf1f2f3f4f5f6f7f8, 9
	words, result := server.alloc(24), client.alloc(8)
	native.PutUint64(words[8:], first)
	r := server.expose(words, verbs.RemoteAtomic)
	for _, step := range []struct{ compare, swap, old uint64 }{
		{second, third, first}, {first, second, first}, {first, third, second},
	} {
		wr := rdma(verbs.OpCompareSwap, r, 8, result)
		wr.Compare, wr.Operand = step.compare, step.swap
		client.do(wr)
		if old := native.Uint64(result); old != step.old {
			e.Fatalf("comparing with %#x gave %#x, want %#x", step.compare, old, step.old)
		}
	}
	client.ping(server)
	want := make([]byte, 24)
	native.PutUint64(want[8:], second)
	e.equal("the target", words, want)
}

// testFetchAdd posts more than the Read depth at once, and wraps the word.
func testFetchAdd(e *env) {
	client, server := e.connect()
	client.need(verbs.OpFetchAdd)
	const step = 1<<60 + 1
	word, results := server.alloc(8), client.slots(min(40, client.caps.SendDepth), 8)
	r := server.expose(word, verbs.RemoteAtomic)
	var chain []*verbs.SendWR
	for _, result := range results {
		wr := rdma(verbs.OpFetchAdd, r, 0, result)
		wr.Operand = step
		chain = append(chain, wr)
	}
	client.do(chain...)
	client.ping(server)
	for i, result := range append(results, word) {
		if got, want := native.Uint64(result), uint64(i)*step; got != want {
			e.Fatalf("after %d additions the word was %#x, want %#x", i, got, want)
		}
	}
}
