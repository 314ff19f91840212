package rpcrdma

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"
	"slices"
	"testing"

	xdr "github.com/rasky/go-xdr/xdr2"
)

func words(w ...uint32) []byte {
	b, _ := binary.Append(nil, binary.BigEndian, w)
	return b
}

func equal(a, b *Header) bool {
	return a.XID == b.XID && a.Version == b.Version && a.Credits == b.Credits && a.Proc == b.Proc &&
		slices.Equal(a.Reads, b.Reads) && slices.EqualFunc(a.Writes, b.Writes, slices.Equal) &&
		slices.Equal(a.Reply, b.Reply) && a.HasReply == b.HasReply &&
		a.Code == b.Code && a.VersionLow == b.VersionLow && a.VersionHigh == b.VersionHigh
}

var (
	segA = Segment{Handle: 0xa1, Length: 0xa2, Offset: 0xa3<<32 | 0xa4}
	segB = Segment{Handle: 0xb1, Length: 0xb2, Offset: 0xb3<<32 | 0xb4}
)

var headers = []struct {
	name     string
	header   Header
	segments int
	wire     []byte
}{
	{"no chunks", Header{XID: 7, Version: 1, Credits: 128}, 0, words(7, 1, 128, 0, 0, 0, 0)},
	{"Read chunk", Header{Version: 1, Reads: []ReadSegment{{116, segA}, {116, segB}}}, 2,
		words(0, 1, 0, 0, 1, 116, 0xa1, 0xa2, 0xa3, 0xa4, 1, 116, 0xb1, 0xb2, 0xb3, 0xb4, 0, 0, 0)},
	{"Write chunks", Header{Version: 1, Writes: []Chunk{{segA, segB}, {}, {segB}}}, 4,
		words(0, 1, 0, 0, 0, 1, 2, 0xa1, 0xa2, 0xa3, 0xa4, 0xb1, 0xb2, 0xb3, 0xb4, 1, 0, 1, 1, 0xb1, 0xb2, 0xb3, 0xb4, 0, 0)},
	{"Reply chunk", Header{Version: 1, Reply: Chunk{segA}, HasReply: true}, 1, words(0, 1, 0, 0, 0, 0, 1, 1, 0xa1, 0xa2, 0xa3, 0xa4)},
	{"empty Reply chunk", Header{Version: 1, HasReply: true}, 0, words(0, 1, 0, 0, 0, 0, 1, 0)},
	{"long call with all lists", Header{Version: 1, Proc: ProcNoMsg, Reads: []ReadSegment{{0, segA}}, Writes: []Chunk{{segB}}, Reply: Chunk{segA}, HasReply: true}, 3,
		words(0, 1, 0, 1, 1, 0, 0xa1, 0xa2, 0xa3, 0xa4, 0, 1, 1, 0xb1, 0xb2, 0xb3, 0xb4, 0, 1, 1, 0xa1, 0xa2, 0xa3, 0xa4)},
	{"ERR_CHUNK", Header{XID: 7, Version: 1, Credits: 64, Proc: ProcError, Code: CodeChunk}, 0, words(7, 1, 64, 4, 2)},
	{"ERR_VERS", Header{XID: 7, Version: 2, Proc: ProcError, Code: CodeVers, VersionLow: 1, VersionHigh: 3}, 0, words(7, 2, 0, 4, 1, 1, 3)},
}

func TestHeaderBytes(t *testing.T) {
	var reused Header
	for _, tc := range slices.Concat(headers, headers) {
		if got := tc.header.Append([]byte("x")); !bytes.Equal(got[1:], tc.wire) || tc.header.Len() != len(tc.wire) {
			t.Errorf("%s: encoded as %x with Len %d, want %x", tc.name, got[1:], tc.header.Len(), tc.wire)
		}
		if n, err := reused.Parse(append(slices.Clone(tc.wire), "the message"...), tc.segments); err != nil || n != len(tc.wire) || !equal(&reused, &tc.header) {
			t.Errorf("%s: decoded %d bytes as %+v: %v", tc.name, n, reused, err)
		}
		if _, err := reused.Parse(tc.wire, tc.segments-1); tc.segments > 0 && !errors.Is(err, ErrSegments) {
			t.Errorf("%s, one segment over the limit: %v", tc.name, err)
		}
		for n := range tc.wire {
			want := ErrTruncated
			if n < 16 {
				want = ErrShort
			} else if tc.header.Version != Version {
				want = ErrVersion
			}
			if _, err := reused.Parse(tc.wire[:n], tc.segments); !errors.Is(err, want) {
				t.Errorf("%s, cut to %d bytes: %v", tc.name, n, err)
			}
		}
	}
}

var badHeaders = []struct {
	name string
	wire []byte
	want error
}{
	{"version 2", words(7, 2, 9, 0, 0, 0, 0), ErrVersion},
	{"version 0, unknown kind", words(7, 0, 9, 99), ErrVersion},
	{"version 2, ERR_CHUNK", words(7, 2, 9, 4, 2), ErrVersion},
	{"RDMA_MSGP", words(7, 1, 9, 2, 0, 0, 0, 0, 0), ErrProc},
	{"RDMA_DONE", words(7, 1, 9, 3), ErrProc},
	{"unknown kind", words(7, 1, 9, 5, 0, 0, 0), ErrProc},
	{"unknown error", words(7, 1, 9, 4, 3), ErrMalformed},
	{"flag of 2", words(7, 1, 9, 0, 0, 2, 0), ErrMalformed},
	{"odd position", words(7, 1, 9, 0, 1, 6, 1, 1, 1, 1, 0, 0, 0), ErrMalformed},
	{"huge Write chunk", words(7, 1, 9, 0, 0, 1, 1<<32-1), ErrSegments},
	{"huge Reply chunk", words(7, 1, 9, 0, 0, 0, 1, 1<<31), ErrSegments},
	{"endless Read list", append(words(7, 1, 9, 0), bytes.Repeat(words(1, 0, 1, 1, 1, 1), 100)...), ErrSegments},
	{"endless empty Write chunks", append(words(7, 1, 9, 0, 0), bytes.Repeat(words(1, 0), 100)...), ErrSegments},
}

func TestBadHeaders(t *testing.T) {
	for _, tc := range badHeaders {
		var h Header
		n, err := h.Parse(tc.wire, 16)
		if n != 0 || !errors.Is(err, tc.want) {
			t.Errorf("%s: %d, %v", tc.name, n, err)
		}
		if !bytes.Equal(words(h.XID, h.Version, h.Credits, uint32(h.Proc)), tc.wire[:16]) || len(h.Reads)+len(h.Writes)+len(h.Reply) > 0 || h.HasReply {
			t.Errorf("%s: the header is left as %+v", tc.name, h)
		}
	}
}

func TestCountIsNotTrusted(t *testing.T) {
	var h Header
	if _, err := h.Parse(words(7, 1, 9, 0, 0, 0, 1, 1<<31-1), math.MaxInt32); !errors.Is(err, ErrTruncated) || cap(h.Reply) > 4 {
		t.Errorf("room for %d segments: %v", cap(h.Reply), err)
	}
}

func TestChunkSizeDoesNotWrap(t *testing.T) {
	if got := (Chunk{{Length: 1<<32 - 1}, {Length: 2}}).Size(); got != 1<<32+1 {
		t.Error(got)
	}
}

func TestReusedHeaderDoesNotAllocate(t *testing.T) {
	var h Header
	buf := make([]byte, 0, 1024)
	allocs := testing.AllocsPerRun(10, func() {
		for _, tc := range headers {
			_, _ = h.Parse(tc.wire, 16)
			buf = h.Append(buf[:0])
		}
		for _, tc := range badHeaders {
			_, _ = h.Parse(tc.wire, 16)
		}
		p, _ := ParsePrivateData(PrivateData{SendSize: 4096}.Append(buf[:0]))
		buf = p.Append(buf[:0])
	})
	if allocs != 0 {
		t.Errorf("%v allocations", allocs)
	}
}

// RFC 8166's XDR definition, for xdr2.
type (
	xdrReads struct {
		Position uint32
		Target   Segment
		Next     *xdrReads `xdr:"optional"`
	}
	xdrWrites struct {
		Entry []Segment
		Next  *xdrWrites `xdr:"optional"`
	}
	xdrLists struct {
		Reads  *xdrReads  `xdr:"optional"`
		Writes *xdrWrites `xdr:"optional"`
		Reply  *[]Segment `xdr:"optional"`
	}
	xdrError struct {
		Code  uint32    `xdr:"union"`
		Range [2]uint32 `xdr:"unioncase=1"`
	}
	xdrHeader struct {
		XID, Version, Credits uint32
		Proc                  uint32   `xdr:"union"`
		Msg                   xdrLists `xdr:"unioncase=0"`
		NoMsg                 xdrLists `xdr:"unioncase=1"`
		Error                 xdrError `xdr:"unioncase=4"`
	}
)

// oracle decodes b with xdr2, and reports whether it is a header that Parse must take.
func oracle(b []byte, maxSegments int) (h Header, n int, ok bool) {
	var x xdrHeader
	n, err := xdr.UnmarshalLimited(bytes.NewReader(b), &x, uint(maxSegments)+1)
	h = Header{XID: x.XID, Version: x.Version, Credits: x.Credits, Proc: Proc(x.Proc),
		Code: ErrCode(x.Error.Code), VersionLow: x.Error.Range[0], VersionHigh: x.Error.Range[1]}
	ok = h.Code == CodeVers || h.Version == Version && (h.Proc <= ProcNoMsg || h.Code == CodeChunk)
	lists, segments := x.Msg, 0
	if h.Proc == ProcNoMsg {
		lists = x.NoMsg
	}
	for r := lists.Reads; r != nil; r = r.Next {
		h.Reads = append(h.Reads, ReadSegment{r.Position, r.Target})
		segments, ok = segments+1, ok && r.Position%4 == 0
	}
	for w := lists.Writes; w != nil; w = w.Next {
		h.Writes, segments = append(h.Writes, w.Entry), segments+max(len(w.Entry), 1)
	}
	if h.HasReply = lists.Reply != nil; h.HasReply {
		h.Reply, segments = *lists.Reply, segments+len(*lists.Reply)
	}
	return h, n, ok && err == nil && segments <= maxSegments
}

func FuzzHeader(f *testing.F) {
	for _, tc := range headers {
		f.Add(tc.wire, uint8(tc.segments))
	}
	for _, tc := range badHeaders {
		f.Add(tc.wire, uint8(16))
	}
	f.Fuzz(func(t *testing.T, b []byte, maxSegments uint8) {
		var h Header
		for _, tc := range headers { // nothing of these may remain
			_, _ = h.Parse(tc.wire, tc.segments)
		}
		b = b[:min(len(b), 1<<16)] // xdr2 recurses along a list
		n, err := h.Parse(b, int(maxSegments))
		want, wantN, ok := oracle(b, int(maxSegments))
		if ok != (err == nil) {
			t.Fatalf("Parse says %v of %+v", err, want)
		}
		if ok && (n != wantN || n != h.Len() || !equal(&h, &want) || !bytes.Equal(h.Append(nil), b[:n])) {
			t.Fatalf("%d bytes as %+v, want %d as %+v", n, h, wantN, want)
		}
	})
}
