package iwarp

import (
	"bytes"
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/verbs"
)

func TestFPDUVectors(t *testing.T) {
	read := readRequest{sinkSTag: 0x101, sinkOffset: 2, size: 3, sourceSTag: 4, sourceOffset: 5}
	for _, tc := range []struct {
		h       header
		payload []byte
		crc     bool
		want    string
	}{
		{header{op: opSend, last: true, msn: 1}, []byte("abc"), true, "0015 4143 00000000 00000000 00000001 00000000 61626300 447065aa"},
		{header{op: opSendInv, stag: 0xaabbccdd, msn: 7, offset: 64}, []byte("abcd"), false, "0016 0144 aabbccdd 00000000 00000007 00000040 61626364 00000000"},
		{header{op: opWrite, last: true, stag: 1}, nil, false, "000e c140 00000001 0000000000000000 00000000"},
		{header{op: opReadResponse, stag: 9, offset: 1 << 40}, []byte("a"), false, "000f 8142 00000009 0000010000000000 61000000 00000000"},
		{readHeader(0), read.append(nil), false,
			"002e 4141 00000000 00000001 00000001 00000000 00000101 0000000000000002 00000003 00000004 0000000000000005 00000000"},
	} {
		tc.h.payload = len(tc.payload)
		want := unhex(tc.want)
		if got := appendFPDU(nil, &tc.h, tc.payload, tc.crc); !bytes.Equal(got, want) {
			t.Errorf("encoded %x, want %x", got, want)
		}
		var h header
		if code := h.parse(want); code != termNone || h != tc.h || fpduLen(want) != len(want) {
			t.Errorf("%x decodes to %+v (%v), %d bytes", want, h, code, fpduLen(want))
		}
	}
}

func TestTerminateText(t *testing.T) {
	const write = "0012 c140 00001234 0000000000000000"
	for body, want := range map[string]string{
		"1101c000" + write: "over a Write to STag 0x1234: access outside the region's bounds (Terminate 1101c000)",
		"12020000":         "no buffer posted",
		"21020000":         "no buffer posted", // the rest as siw sends them on x86
		"02020000":         "CRC mismatch",
		"10000300" + write: "over a Write to STag 0x1234: invalid STag",
		"7f330000":         "layer 7, type 15, code 51",
		"":                 "terminated",
	} {
		if got := parseTerminate(unhex(body)).Error(); !strings.Contains(got, want) {
			t.Errorf("%s reads %q, want %q in it", body, got, want)
		}
	}
}

func FuzzMPA(f *testing.F) {
	f.Add(usualRequest.append(nil, requestKey))
	f.Add((&mpaFrame{revision: 1, crc: true, private: []byte("abc")}).append(nil, requestKey))
	f.Fuzz(func(t *testing.T, b []byte) {
		r := bytes.NewReader(b)
		frame, err := readMPA(r, requestKey)
		if err != nil {
			return
		}
		used, again := b[:len(b)-r.Len()], frame.append(nil, requestKey)
		if !bytes.Equal(again[17:], used[17:]) || again[16]&0xe0 != used[16]&0xe0 || len(frame.private) > maxPrivateData {
			t.Fatalf("%x encodes again as %x", used, again)
		}
		if reply, err := readMPA(bytes.NewReader(frame.rejection()), replyKey); err != nil || !reply.rejected {
			t.Fatalf("its rejection reads as %+v, %v", reply, err)
		}
		if terms := (terms{peer: frame, ird: 4, ord: 4}); terms.takeReply(&usualRequest) == nil && (terms.ord > 4 || terms.ird > 128) {
			t.Fatalf("as a reply it settles %+v", terms)
		}
	})
}

func FuzzDDP(f *testing.F) {
	f.Add(emptyWrite)
	f.Add(readFPDU(1, readRequest{size: 8}))
	f.Fuzz(func(t *testing.T, b []byte) {
		if text := parseTerminate(b).Error(); strings.ContainsAny(text, "\n\x1b") {
			t.Fatalf("as a Terminate it reads %q", text)
		}
		var h, again header
		if len(b) < untaggedLen || h.parse(b) != termNone {
			return
		}
		if again.parse(h.append(nil)) != termNone || again != h || h.len()+h.payload+h.trailerLen() != fpduLen(b) {
			t.Fatalf("%x decodes to %+v, and again to %+v", b, h, again)
		}
	})
}

// FuzzStream feeds a queue pair a whole stream. Keys are random, so the stream
// names the regions by placeholders.
func FuzzStream(f *testing.F) {
	const key, addr, roKey, roAddr = "WKEY", "WADDRES", "RKEY", "RADDRES"
	f.Add(bytes.Join([][]byte{
		unhex("0012 c140"), []byte(key + addr + "\x04" + "data" + "\x00\x00\x00\x00"),
		unhex("002e 4141 00000000 00000001 00000001 00000000 00000001 0000000000000000 00000010"), []byte(roKey + roAddr + "\x00\x00\x00\x00\x00"),
		fpdu(header{op: opReadResponse, stag: sinkSTag(0)}, pattern(60)),
		fpdu(header{op: opReadResponse, stag: sinkSTag(0), offset: 60, last: true}, pattern(4)),
		fpdu(header{op: opSendInv, stag: 0x574b4559, msn: 1, last: true}, pattern(9)),
		fpdu(header{op: opTerminate, msn: 1, last: true}, unhex("01000000")),
	}, nil), uint16(30), false)
	f.Add(fpdu(header{op: opSend, msn: 1, last: true}, pattern(64)), uint16(3), true)
	f.Fuzz(func(t *testing.T, stream []byte, split uint16, crc bool) {
		qp, s, _ := scripted(t, crc)
		memory := make([]byte, 9*64)
		part := func(i int) []byte { return memory[i*64:][:64] }
		_, rw := qp.register(part(1), verbs.RemoteWrite)
		_, ro := qp.register(part(7), verbs.RemoteRead)
		qp.recv(part(3))
		qp.post(verbs.SendWR{Op: verbs.OpRead, Flags: verbs.Signaled, SGL: [][]byte{part(5)}})
		for name, r := range map[[2]string]verbs.Region{{key, addr}: rw, {roKey, roAddr}: ro} {
			wire := (&header{op: opWrite, stag: r.Key, offset: r.Addr}).append(nil)
			stream = bytes.ReplaceAll(bytes.ReplaceAll(stream, []byte(name[0]), wire[4:8]), []byte(name[1]), wire[8:15])
		}
		at := min(int(split), len(stream))
		s.play(t, stream[:at], stream[at:])
		must(t, qp.Close())
		for _, i := range []int{0, 2, 4, 6, 7, 8} {
			if !bytes.Equal(part(i), make([]byte, 64)) {
				t.Errorf("the peer wrote to part %d, which it was not offered", i)
			}
		}
		if len(qp.wcs) != 2 {
			t.Errorf("%d completions for 2 requests", len(qp.wcs))
		}
	})
}
