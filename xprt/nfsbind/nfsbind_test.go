package nfsbind

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// An xdr is an encoded value. The tests write theirs out by hand, from the RFCs.
type xdr = []byte

func words(values ...uint32) (b xdr) {
	for _, v := range values {
		b = binary.BigEndian.AppendUint32(b, v)
	}
	return b
}

func str(s string) xdr { return cat(words(uint32(len(s))), xdr(s), rpcmsg.Padding(len(s))) }
func zeros(n int) xdr  { return make(xdr, n) }
func cat(p ...xdr) xdr { return slices.Concat(p...) }

func callOf(program, version, proc uint32, args ...xdr) xdr {
	h := rpcmsg.Call{
		XID: 1, Method: rpcmsg.Method{Program: program, Version: version, Procedure: proc},
		Cred: rpcmsg.Auth{Flavor: rpcmsg.AuthSys, Body: cat(words(0), str("host1"), words(0, 0, 0))},
	}
	return cat(h.Append(nil), cat(args...))
}

func call3(proc uint32, args ...xdr) xdr { return callOf(100003, 3, proc, args...) }

func call4(ops ...xdr) xdr {
	return callOf(100003, 4, 1, str("tag"), words(1, uint32(len(ops))), cat(ops...))
}

// replyOf has a verifier, as buildbarn's replies do, so that no offset is fixed.
func replyOf(results ...xdr) xdr {
	h := rpcmsg.Reply{XID: 1, Verf: rpcmsg.Auth{Flavor: rpcmsg.AuthShort, Body: zeros(32)}}
	return cat(h.Append(nil), cat(results...))
}

func reply4(results ...xdr) xdr {
	return replyOf(words(0), str("tag"), words(uint32(len(results))), cat(results...))
}

var (
	fh       = str("a handle!")
	attrs3   = cat(words(1), zeros(84))
	sequence = cat(words(53), zeros(32))
	putFH    = cat(words(22), fh)
	write4   = cat(words(38), zeros(28), str("DATA!"))
	read4    = cat(words(25), zeros(24), words(8191))

	sequenceOK = cat(words(53, 0), zeros(36))
	putFHOK    = words(22, 0)
)

func readOK(data string) xdr { return cat(words(25, 0, 1), str(data)) }

// at returns the strings at the offsets.
func at(msg xdr, items []int) (found []string) {
	for _, off := range items {
		found = append(found, string(msg[off+4:][:binary.BigEndian.Uint32(msg[off:])]))
	}
	return found
}

const inline = 4096 - 52 // what fits beside a header with one Write chunk

var calls = []struct {
	name     string
	msg      xdr
	items    []string
	sinks    []int
	min, max int // of MaxReply
	changes  bool
}{
	{"v3 NULL", call3(0), nil, nil, 424, 512, false},
	{"v3 READ", call3(6, fh, words(0, 0, 4097)), nil, []int{4097}, 424 + 104, 600, false},
	{"v3 READ of nothing", call3(6, fh, words(0, 0, 0)), nil, nil, 424 + 104, 600, false},
	{"v3 READ of 4 GiB", call3(6, fh, words(0, 0, 0xffffffff)), nil, []int{1 << 20}, 424 + 104, 600, false},
	{"v3 READLINK", call3(5, fh), nil, nil, 424 + 96 + 4096, 5000, false},
	{"v3 WRITE", call3(7, fh, words(0, 0, 5, 2), str("DATA!")), []string{"DATA!"}, nil, 424 + 136, 900, true},
	{"v3 CREATE", call3(8, fh, str("name"), words(2, 7, 7)), nil, nil, 424 + 280, 900, true},
	{"v3 SYMLINK", call3(10, fh, str("name"), words(0, 0, 0, 0, 0, 1), str("to")), []string{"to"}, nil, 424 + 280, 900, true},
	{"v3 SYMLINK, all set", call3(10, fh, str("n"), words(1, 9, 1, 9, 1, 9, 1, 9, 9, 2, 9, 9, 2, 9, 9), str("to")), []string{"to"}, nil, 424 + 280, 900, true},
	{"v3 READDIR", call3(16, fh, zeros(16), words(8192)), nil, nil, 424 + 8192 + 108, 10000, false},
	{"v3 READDIRPLUS", call3(17, fh, zeros(16), words(512, 32768)), nil, nil, 424 + 32768 + 108, 35000, false},
	{"v3 procedure 22", call3(22), nil, nil, 0, 0, false},
	{"GETACL", callOf(100227, 3, 1, fh, words(15)), nil, nil, 424 + 2*1024*12, 26000, false},
	{"EXPORT", callOf(100005, 3, 5), nil, nil, 128 << 10, 129 << 10, false},
	{"another program", callOf(100021, 4, 7, words(0xffffffff)), nil, nil, 0, 0, false},

	{"v4 READ", call4(sequence, putFH, read4), nil, []int{8191}, 424 + 84, 600, false},
	{"v4 READ and GETATTR", call4(putFH, read4, words(9, 2, 0x0010011a, 0x00b0a23a)), nil, []int{8191}, 424 + 2048, inline, false},
	{"v4 WRITE and GETATTR", call4(sequence, putFH, write4, words(9, 1, 0x18)), []string{"DATA!"}, nil, 424 + 120, 800, false},
	{"v4.0 WRITEs", call4(putFH, write4, write4), []string{"DATA!", "DATA!"}, nil, 424 + 76, 800, true},
	{"v4 CREATE of a link", call4(putFH, cat(words(6, 5), str("to"), str("name"), words(0, 0))), []string{"to"}, nil, 424, 800, true},
	{"v4 two READs", call4(putFH, read4, read4), nil, nil, 424 + 2*8192, 17000, false},
	{"v4 READLINK", call4(putFH, words(27)), nil, nil, 424 + 4096, 5000, false},
	{"v4 READLINK and READ", call4(putFH, words(27), read4), nil, nil, 424 + 4096 + 8192, 13000, false},
	{"v4 READ_PLUS", call4(putFH, cat(words(68), zeros(24), words(1<<20))), nil, nil, 424 + 1<<20 + 64, 2 << 20, false},
	{"v4 ACL", call4(putFH, words(9, 1, 1<<12)), nil, nil, 128 << 10, 129 << 10, false},
	{"v4 unknown attribute", call4(putFH, words(9, 4, 0, 0, 0, 1)), nil, nil, 128 << 10, 129 << 10, false},
	{"v4 READDIR", call4(putFH, cat(words(26), zeros(16), words(100, 32768, 0))), nil, nil, 424 + 32768, 35000, false},
	{"v4 unknown operation", call4(putFH, words(999), read4), nil, nil, 0, 0, true},
	{"v4 cut off", call4(putFH, read4[:8]), nil, nil, 0, 0, false},
	{"v4.0 OPEN and WRITE", call4(putFH, cat(words(18, 1, 2, 0, 7, 7), str("owner"), words(1, 3, 7, 7, 1, 16), str("size...."), words(0), str("name")), write4), []string{"DATA!"}, nil, 424 + 1024, inline, true},
	{"v4.0 LOCK and WRITE", call4(cat(words(12, 1, 0), zeros(16), words(1, 1), zeros(16), words(1, 7, 7), str("owner")), write4), []string{"DATA!"}, nil, 424 + 1024, inline, true},
}

func TestCall(t *testing.T) {
	for _, c := range calls {
		var plan xprt.Plan
		msg := bytes.Clone(c.msg)
		err := New(nil).Call(msg, nil, &plan)
		if err != nil || !slices.Equal(at(msg, plan.Items), c.items) || !slices.Equal(plan.Sinks, c.sinks) || plan.MaxReply < c.min || plan.MaxReply > c.max {
			t.Errorf("%s: %+v, %v; want items %q, sinks %v and a bound from %d to %d", c.name, plan, err, c.items, c.sinks, c.min, c.max)
		}
		if got := NonIdempotent(&xprt.Request{Msg: c.msg}); got != c.changes {
			t.Errorf("%s: NonIdempotent is %v", c.name, got)
		}
	}
}

func TestCallCutOff(t *testing.T) {
	for _, c := range calls {
		m, body := body(c.msg)
		end := len(c.msg)
		if len(c.items) > 0 {
			end -= rpcmsg.Pad(len(c.items[0])) // which may be missing
		}
		for n := body; n < end && find(m) != nil; n++ {
			if err := New(nil).Call(bytes.Clone(c.msg[:n]), nil, new(xprt.Plan)); err == nil {
				t.Errorf("%s passes with %d of its %d bytes", c.name, n, len(c.msg))
			}
		}
	}
}

func TestCallWithAChunk(t *testing.T) {
	msg := call3(7, fh, words(0, 0, 5, 2, 5))
	for _, c := range []struct {
		position, size int
		ok             bool
	}{{len(msg), 5, true}, {len(msg), 8, true}, {len(msg), 4, false}, {len(msg), 9, true}, {len(msg) - 8, 5, false}} {
		if err := New(nil).Call(msg, []xprt.Payload{{Position: c.position, Data: zeros(c.size)}}, new(xprt.Plan)); (err == nil) != c.ok {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

var replies = []struct {
	name        string
	call, reply xdr
	items       []string
	bad         bool
}{
	{"v3 READ", call3(6), replyOf(words(0), attrs3, words(3, 1), str("abc")), []string{"abc"}, false},
	{"v3 READ without attributes", call3(6), replyOf(words(0, 0, 0, 1), str("")), []string{""}, false},
	{"v3 READ that failed", call3(6), replyOf(words(5), attrs3), nil, false},
	{"v3 READ cut off", call3(6), replyOf(words(0, 0, 9, 1, 9, 0)), nil, true},
	{"v3 READLINK", call3(5), replyOf(words(0), attrs3, str("to")), []string{"to"}, false},
	{"denied", call3(6), words(1, 1, 1, 1, 1, 0, 0, 3, 1, 3, 7), nil, false},
	{"PROG_MISMATCH without its range", call3(6), words(1, 1, 0, 0, 0, 2), nil, false},
	{"v4 READ", call4(), reply4(sequenceOK, putFHOK, readOK("abcde")), []string{"abcde"}, false},
	{"v4 several", call4(), reply4(readOK(""), cat(words(27, 0), str("to")), words(34, 0, 1, 16), readOK("x"), words(25, 5)), []string{"", "to", "x"}, false},
	{"v4 READ_PLUS", call4(), reply4(cat(words(68, 0, 1, 2, 1), zeros(16), words(0, 0, 0), str("plus")), readOK("x")), []string{"x"}, false},
	{"v4 OPEN with a delegation", call4(), reply4(cat(words(18, 0), zeros(40), words(1, 16, 2), zeros(20), words(1, 0, 0, 0, 0, 0), str("who")), readOK("x")), []string{"x"}, false},
	{"v4 unknown operation", call4(), reply4(readOK("x"), words(999, 0), readOK("y")), []string{"x"}, true},
	{"v4 ILLEGAL", call4(), reply4(readOK("x"), words(10044, 10044)), []string{"x"}, false},
}

func TestReply(t *testing.T) {
	for _, c := range replies {
		items, err := New(nil).Reply(c.call, c.reply, nil, nil)
		if got := at(c.reply, items); !slices.Equal(got, c.items) || (err != nil) != c.bad {
			t.Errorf("%s: %q, %v", c.name, got, err)
		}
	}
}

func TestReplyWithAChunk(t *testing.T) {
	reply := reply4(words(25, 0, 0, 5), readOK("inline"))
	for size, ok := range map[int]bool{5: true, 8: true, 4: false, 9: true} {
		items, err := New(nil).Reply(call4(), reply, [][]byte{zeros(size)}, nil)
		if (err == nil) != ok || ok && (len(items) != 2 || at(reply, items[1:])[0] != "inline") {
			t.Errorf("with %d bytes placed: %v, %v", size, items, err)
		}
	}
}

func TestSizesAreLowered(t *testing.T) {
	fsinfo := func(n uint32) xdr {
		return replyOf(words(0), attrs3, words(n, n, 4096, n, 512, 4096, n, 1<<30, 1<<30, 0, 1, 27))
	}
	getattr := func(high, n uint32) xdr {
		values := cat(words(2, 1<<31, 1<<31), words(1, 0, 0, 0), str("who"), fh, words(1<<30, 1<<30, high, n, high, n, 1<<30))
		return reply4(putFHOK, cat(words(9, 0, 2, 1|1<<12|1<<19|1<<27|1<<30|1<<31, 1<<1), str(string(values))))
	}
	for maxIO, want := range map[int]uint32{0: 1 << 20, 65536: 65536, 1 << 29: 1 << 28, -1: 1 << 28} {
		b := New(&Config{MaxIO: maxIO})
		for _, c := range [][3]xdr{{call3(19), fsinfo(1 << 28), fsinfo(want)}, {call4(), getattr(0, 1<<28), getattr(0, want)}} {
			if _, err := b.Reply(c[0], c[1], nil, nil); err != nil || !bytes.Equal(c[1], c[2]) {
				t.Errorf("MaxIO %d: %v\n got %x\nwant %x", maxIO, err, c[1], c[2])
			}
		}
		read := call3(6, fh, words(0, 0, 1<<28))
		if err := b.Call(read, nil, new(xprt.Plan)); err != nil || !bytes.Equal(read, call3(6, fh, words(0, 0, want))) {
			t.Errorf("MaxIO %d: the READ is %x, %v", maxIO, read, err)
		}
	}
	huge := getattr(1, 0)
	if _, err := New(nil).Reply(call4(), huge, nil, nil); err != nil || !bytes.Equal(huge, getattr(0, 1<<20)) {
		t.Errorf("a maxread of 4 GiB became %x, %v", huge, err)
	}
}

func TestGSS(t *testing.T) {
	for _, c := range []struct {
		proc, service uint32
		plain         bool
	}{{0, 1, true}, {0, 2, false}, {0, 3, false}, {1, 1, false}} {
		h := rpcmsg.Call{Method: read3, Cred: rpcmsg.Auth{Flavor: rpcmsg.AuthGSS, Body: cat(words(1, c.proc, 9, c.service), str("context"))}}
		sent := cat(h.Append(nil), fh, words(0, 0, 1<<30))
		call := bytes.Clone(sent)
		var plan xprt.Plan
		err := New(nil).Call(call, nil, &plan)
		items, _ := New(nil).Reply(call, replies[0].reply, nil, nil)
		if err != nil || (plan.MaxReply > 0) != c.plain || (len(items) > 0) != c.plain || bytes.Equal(call, sent) == c.plain {
			t.Errorf("%+v: %+v, items %v, %v", c, plan, items, err)
		}
	}
}

func TestEveryOperationHasAShape(t *testing.T) {
	for op := 3; op <= 75; op++ {
		if p := nfs4[op]; p.args == nil || p.result == nil {
			t.Errorf("operation %d is %+v", op, p)
		}
	}
	if i := slices.Index(attributes[:], nil); i >= 0 {
		t.Errorf("attribute %d has no shape", i)
	}
}

func TestMethodName(t *testing.T) {
	for m, want := range map[[3]uint32]string{
		{100003, 3, 21}: "nfs3/COMMIT", {100003, 4, 0}: "nfs4/NULL", {100003, 4, 1}: "nfs4/COMPOUND",
		{100227, 3, 2}: "nfsacl3/SETACL", {100005, 3, 1}: "mount3/MNT", {100003, 3, 22}: "", {100003, 4, 2}: "",
	} {
		if got := MethodName(m[0], m[1], m[2]); got != want {
			t.Errorf("%v is %q, want %q", m, got, want)
		}
	}
}

func TestNoAllocation(t *testing.T) {
	b, plan, items, req := New(nil), &xprt.Plan{}, []int(nil), new(xprt.Request)
	if n := testing.AllocsPerRun(10, func() {
		for _, c := range calls {
			req.Msg = append(req.Msg[:0], c.msg...)
			*plan = xprt.Plan{Items: plan.Items[:0], Sinks: plan.Sinks[:0]}
			_ = b.Call(req.Msg, nil, plan)
			NonIdempotent(req)
		}
		for _, c := range replies {
			items, _ = b.Reply(c.call, c.reply, nil, items[:0])
		}
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

// checkItems holds what the adapters rely on: each item lies whole in msg, after the last.
func checkItems(t *testing.T, msg xdr, items []int) {
	end := int64(8)
	for _, off := range items {
		if int64(off) < end || off%4 != 0 || off > len(msg)-4 {
			t.Fatalf("items %v in %d bytes", items, len(msg))
		}
		if end = int64(off) + 4 + padded(binary.BigEndian.Uint32(msg[off:])); end > int64(len(msg)) {
			t.Fatalf("item %d runs past the end", off)
		}
	}
}

func FuzzBinding(f *testing.F) {
	for _, c := range calls {
		f.Add(c.msg, replies[0].reply)
	}
	for _, c := range replies {
		f.Add(c.call, c.reply)
	}
	for op := range nfs4[3:] {
		f.Add(call4(sampleOp(op+3, nfs4[op+3].args, 1), write4), reply4(sampleOp(op+3, nfs4[op+3].result, 0), readOK("x")))
	}
	lowering, leaving := New(nil), New(&Config{MaxIO: -1})
	f.Fuzz(func(t *testing.T, givenCall, givenReply []byte) {
		for _, b := range []xprt.Binding{lowering, leaving} {
			call, reply := bytes.Clone(givenCall), bytes.Clone(givenReply)
			var plan xprt.Plan
			NonIdempotent(&xprt.Request{Msg: call})
			_ = b.Call(call, nil, &plan)
			checkItems(t, call, plan.Items)
			if plan.MaxReply < 0 || len(plan.Sinks) > 1 || len(plan.Sinks) == 1 && (plan.Sinks[0] <= 0 || plan.MaxReply < rpcmsg.MaxReplyHeader) {
				t.Fatalf("%+v", plan)
			}
			items, err := b.Reply(call, reply, nil, nil)
			checkItems(t, reply, items)
			if b == leaving && (!bytes.Equal(call, givenCall) || !bytes.Equal(reply, givenReply)) {
				t.Fatal("a message changed")
			}
			if len(items) == 0 {
				continue
			}
			// The walk is the same with the first item in a chunk.
			data := []byte(at(reply, items[:1])[0])
			gone := rpcmsg.Padded(len(data))
			rest, restErr := b.Reply(call, cat(reply[:items[0]+4], reply[items[0]+4+gone:]), [][]byte{data}, nil)
			for i := 1; i < len(rest); i++ {
				rest[i] += gone
			}
			if !slices.Equal(rest, items) || restErr != err {
				t.Fatalf("items %v, %v; with a chunk %v, %v", items, err, rest, restErr)
			}
		}
	})
}
