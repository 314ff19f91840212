package verbstest

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// sizes lie on both sides of the padding unit, the RoCE MTUs and the longest
// iWARP frame.
var sizes = []int{0, 1, 2, 3, 4, 5, 255, 256, 257, 1023, 1024, 1025, 4095, 4096, 4097,
	8192, 12289, 65535, 65536, 65537, maxSize}

const (
	maxSize = 1<<20 + 1
	guard   = 64 // bytes on each side of a destination that must not change
)

func transferCases() []testCase {
	var cases []testCase
	for _, kind := range []struct {
		name string
		op   verbs.Opcode
	}{
		{"Send", verbs.OpSend}, {"SendWithImm", verbs.OpSendWithImm}, {"SendWithInv", verbs.OpSendWithInv},
		{"Write", verbs.OpWrite}, {"WriteWithImm", verbs.OpWriteWithImm},
		{"Read", verbs.OpRead}, {"ReadWithInv", verbs.OpReadWithInv},
	} {
		add := func(name string, run func(*mover)) {
			cases = append(cases, testCase{kind.name + "/" + name, func(e *env) {
				from, to := e.connect()
				if name == "FromServer" {
					from, to = to, from
				}
				run(newMover(from, to, kind.op))
			}})
		}
		add("Sizes", func(m *mover) { m.each(sizes...) })
		add("FromServer", func(m *mover) { m.each(0, 1, 4097, 65537) })
		add("SGEs", (*mover).testSGEs)
		add("GoMemory", (*mover).testGoMemory)
		if kind.op <= verbs.OpWriteWithImm {
			add("Inline", (*mover).testInline)
		}
	}
	return append(cases, testCase{"ZeroLength/JunkKeys", testJunkKeys})
}

// A mover moves data with one opcode, and checks the bytes, their surroundings
// and both completions.
type mover struct {
	*env
	from, to      *end
	op            verbs.Opcode
	flags         verbs.SendFlags
	local, remote []byte
	localMR, mr   verbs.MR
	spare         []byte // what the key to invalidate covers
	round         uint32
}

func newMover(from, to *end, op verbs.Opcode) *mover {
	from.need(op)
	if op == verbs.OpSendWithInv && !to.caps.RemoteInvalidation {
		from.e.Skip("the peer's keys cannot be invalidated remotely")
	}
	m := &mover{env: from.e, from: from, to: to, op: op, localMR: from.allocMR(), mr: to.allocMR()}
	m.local, m.remote, m.spare = from.alloc(maxSize+4096), to.alloc(maxSize+4096), to.alloc(8)
	return m
}

func (m *mover) reads() bool { return m.op == verbs.OpRead || m.op == verbs.OpReadWithInv }

func (m *mover) each(sizes ...int) {
	for _, size := range sizes {
		m.move(size)
	}
}

func (m *mover) testSGEs() {
	limit := m.from.caps.MaxSGE
	if m.reads() {
		limit = m.from.caps.MaxReadSGE
	}
	limit = min(limit, 32)
	for _, shape := range [][]int{
		{}, {1, 1}, {3, 4093, 1}, {4096, 4096}, {1, 70001, 2}, {0, 5, 0, 1020},
		slices.Repeat([]int{1}, limit), slices.Repeat([]int{1021}, limit),
	} {
		if len(shape) <= limit {
			m.move(shape...)
		}
	}
}

func (m *mover) testGoMemory() {
	m.local, m.remote = make([]byte, len(m.local)), make([]byte, len(m.remote))
	m.each(1, 4097, 300_001)
}

func (m *mover) testInline() {
	limit := m.from.caps.MaxInline
	if limit == 0 {
		m.Skip("the queue pair takes no inline data")
	}
	m.flags = verbs.Inline
	m.each(0, 1, limit)
	if m.from.caps.MaxSGE > 1 {
		m.move(limit/2, limit-limit/2)
	}
}

// move makes one transfer, whose local buffers have the given lengths and a
// gap between them.
func (m *mover) move(lengths ...int) {
	m.Helper()
	m.round++
	const gap = 3
	start := guard + int(m.round%8)
	wr := &verbs.SendWR{Op: m.op, Flags: m.flags | verbs.Signaled, Imm: 0x01020304 * m.round}
	size, off := 0, start
	for _, n := range lengths {
		wr.SGL = append(wr.SGL, m.local[off:off+n])
		size, off = size+n, off+n+gap
	}
	local, remote := m.fill(m.local[:off+guard]), m.fill(m.remote[:start+size+guard])
	wantLocal, wantRemote := bytes.Clone(local), bytes.Clone(remote)
	at, off := start, start
	for _, n := range lengths {
		if m.reads() {
			copy(wantLocal[off:off+n], remote[at:])
		} else {
			copy(wantRemote[at:at+n], local[off:])
		}
		at, off = at+n, off+n+gap
	}

	what := fmt.Sprintf("%v of %v bytes", m.op, lengths)
	wantRecv := m.prepare(wr, remote, start, size)
	m.from.post(wr)
	clear(wr.SGL) // the list was copied
	if m.flags&verbs.Inline != 0 {
		copy(wantLocal, m.fill(local)) // and so were the bytes
	}
	if wc := m.from.sent(wr); wc.Len != size {
		m.Fatalf("%s: the completion has length %d", what, wc.Len)
	}
	m.finish(what, wantRecv)
	m.equal(what+", the local memory", local, wantLocal)
	m.equal(what+", the remote memory", remote, wantRemote)
}

// prepare readies both ends for wr, and returns the Receive completion that it
// should cause, if any.
func (m *mover) prepare(wr *verbs.SendWR, remote []byte, start, size int) *verbs.WC {
	m.Helper()
	want := &verbs.WC{Op: verbs.OpRecv, Len: size}
	if m.op <= verbs.OpSendWithInv {
		m.to.postRecv(remote[start : start+size+int(m.round%2)*guard]) // an exact fit, or with room
	} else {
		access := verbs.RemoteWrite
		if m.reads() {
			access = verbs.RemoteRead
		}
		r := m.to.register(m.mr, remote[1:], access)
		wr.RemoteKey, wr.RemoteAddr = r.Key, r.Addr+uint64(start-1)
	}
	switch m.op {
	case verbs.OpSend:
	case verbs.OpSendWithImm:
		want.Flags, want.Imm = verbs.WithImm, wr.Imm
	case verbs.OpSendWithInv:
		wr.InvalidateKey = m.to.register(m.mr, m.spare, verbs.RemoteWrite).Key
		want.Flags, want.InvalidatedKey = verbs.WithInv, wr.InvalidateKey
	case verbs.OpWriteWithImm:
		m.to.postRecv(remote[:m.round%2*guard]) // not written to, and may be empty
		want.Op, want.Flags, want.Imm = verbs.OpRecvWriteImm, verbs.WithImm, wr.Imm
	case verbs.OpReadWithInv:
		// The next round's REG_MR fails unless this round invalidates.
		m.from.register(m.localMR, m.local, verbs.RemoteWrite)
		wr.MR = m.localMR
		return nil
	default:
		return nil
	}
	return want
}

// finish waits until the transfer has reached the peer, and takes back its keys.
func (m *mover) finish(what string, want *verbs.WC) {
	m.Helper()
	if want == nil {
		m.from.ping(m.to)
	} else {
		wc := m.to.received()
		got := verbs.WC{Op: wc.Op, Len: wc.Len, Flags: wc.Flags &^ verbs.Emulated}
		if wc.Flags&verbs.WithImm != 0 {
			got.Imm = wc.Imm
		}
		if wc.Flags&verbs.WithInv != 0 {
			got.InvalidatedKey = wc.InvalidatedKey
		}
		if got != *want {
			m.Fatalf("%s: the Receive completed as %+v, want %+v", what, got, *want)
		}
	}
	if m.op >= verbs.OpWrite {
		m.to.invalidate(m.mr)
	}
	m.mr.Unmap()
	m.localMR.Unmap()
}

func testJunkKeys(e *env) {
	client, server := e.connect()
	for _, junk := range []verbs.Region{{}, {Key: 0xdeadbeef, Addr: 1<<64 - 3}} {
		client.do(rdma(verbs.OpWrite, junk, 0))
		client.do(rdma(verbs.OpRead, junk, 0))
		if client.caps.Ops.Has(verbs.OpWriteWithImm) {
			server.postRecv(nil)
			client.do(rdma(verbs.OpWriteWithImm, junk, 0))
			server.received()
		}
	}
	client.ping(server)
}
