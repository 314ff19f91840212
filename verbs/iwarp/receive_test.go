package iwarp

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/verbs"
)

func TestSplitAtEveryByte(t *testing.T) {
	data := pattern(21)
	run := func(crc bool, split func([]byte) [][]byte) int {
		qp, s, _ := scripted(t, crc)
		target, sink, inbox := make([]byte, 21), make([]byte, 21), make([]byte, 32)
		_, r := qp.register(target, verbs.RemoteWrite)
		qp.recv(inbox)
		qp.post(verbs.SendWR{Op: verbs.OpRead, Flags: verbs.Signaled, SGL: [][]byte{sink[:3], sink[3:]}})
		stream := slices.Concat(
			fpdu(header{op: opWrite, stag: r.Key, offset: r.Addr}, data[:6]),
			fpdu(header{op: opWrite, stag: r.Key, offset: r.Addr + 6, last: true}, data[6:]),
			readFPDU(1, readRequest{sourceSTag: 0xbad}),
			fpdu(header{op: opSendInv, stag: r.Key, msn: 1}, data[:8]),
			fpdu(header{op: opReadResponse, stag: sinkSTag(0)}, data[:1]),
			fpdu(header{op: opReadResponse, stag: sinkSTag(0), offset: 1, last: true}, data[1:]),
			fpdu(header{op: opSendInv, stag: r.Key, msn: 1, offset: 8, last: true}, data[8:]))
		s.play(t, split(stream)...)
		read, recv := qp.expect(verbs.StatusSuccess), qp.expect(verbs.StatusSuccess)
		must(t, qp.Close())
		if read.Op != verbs.OpRead || recv.Len != 21 || recv.InvalidatedKey != r.Key || !errors.Is(qp.Err(), verbs.ErrDisconnected) ||
			!bytes.Equal(target, data) || !bytes.Equal(sink, data) || !bytes.Equal(inbox[:21], data) {
			t.Fatalf("CRC %v: %+v, %+v, %v\n%x\n%x\n%x", crc, read, recv, qp.Err(), target, sink, inbox)
		}
		return len(stream)
	}
	for _, crc := range []bool{false, true} {
		n := run(crc, func(b []byte) [][]byte { return slices.Collect(slices.Chunk(b, 1)) })
		for at := range n {
			run(crc, func(b []byte) [][]byte { return [][]byte{b[:at], b[at:]} })
		}
	}
}

func TestCutMessageIsNotDelivered(t *testing.T) {
	frame := fpdu(header{op: opSend, msn: 1, last: true}, pattern(5))
	for at := range frame {
		qp, s, _ := scripted(t, false)
		qp.recv(make([]byte, 8))
		s.play(t, frame[:at])
		qp.expect(verbs.StatusFlushed)
		must(t, qp.Close())
	}
}

func TestViolations(t *testing.T) {
	type regions struct{ w, r verbs.Region }
	x := pattern(8)
	send := fpdu(header{op: opSend, msn: 1, last: true}, x)
	fixed := func(frames ...[]byte) func(regions) []byte {
		return func(regions) []byte { return slices.Concat(frames...) }
	}
	patched := func(frame []byte, at int, to byte) func(regions) []byte {
		frame = slices.Clone(frame)
		frame[at] = to
		return fixed(frame)
	}
	write := func(key uint32, addr uint64) []byte {
		return fpdu(header{op: opWrite, stag: key, offset: addr, last: true}, x)
	}
	read := func(key uint32, addr uint64, size uint32) []byte {
		return readFPDU(1, readRequest{sourceSTag: key, sourceOffset: addr, size: size})
	}
	for name, tc := range map[string]struct {
		stream func(regions) []byte
		code   uint16
		flags  byte
	}{
		"CRC":              {patched(send, 21, 0xff), 0x2002, 0},
		"ShortFPDU":        {patched(send, 1, 4), 0x2003, 0},
		"UntaggedVersion":  {patched(send, 2, 0x42), 0x1206, 0xc0},
		"TaggedVersion":    {patched(emptyWrite, 2, 0xc0), 0x1104, 0xc0},
		"RDMAPVersion":     {patched(send, 3, 0x83), 0x0205, 0xc0},
		"Opcode":           {patched(send, 3, 0x48), 0x0206, 0xc0},
		"TaggedSend":       {patched(emptyWrite, 3, 0x43), 0x0206, 0xc0},
		"Queue":            {patched(send, 11, 1), 0x1201, 0xc0},
		"SendMSN":          {patched(send, 15, 2), 0x1203, 0xc0},
		"SendOffset":       {patched(send, 19, 4), 0x1204, 0xc0},
		"SendTooLong":      {fixed(fpdu(header{op: opSend, msn: 1}, pattern(16)), fpdu(header{op: opSend, msn: 1, offset: 16}, x[:1])), 0x1205, 0xc0},
		"NoReceive":        {fixed(send, fpdu(header{op: opSend, msn: 2, last: true}, x)), 0x1202, 0xc0},
		"InvalidateSTag":   {patched(send, 3, 0x44), 0x0109, 0xc0},
		"WriteSTag":        {func(r regions) []byte { return write(r.w.Key^1, r.w.Addr) }, 0x1100, 0xc0},
		"WritePastEnd":     {func(r regions) []byte { return write(r.w.Key, r.w.Addr+9) }, 0x1101, 0xc0},
		"WriteBeforeStart": {func(r regions) []byte { return write(r.w.Key, r.w.Addr-1) }, 0x1101, 0xc0},
		"WriteRights":      {func(r regions) []byte { return write(r.r.Key, r.r.Addr) }, 0x0102, 0xc0},
		"ReadSTag":         {func(r regions) []byte { return read(r.r.Key^1, r.r.Addr, 1) }, 0x0100, 0xe0},
		"ReadBounds":       {func(r regions) []byte { return read(r.r.Key, r.r.Addr, 17) }, 0x0101, 0xe0},
		"ReadHuge":         {func(r regions) []byte { return read(r.r.Key, r.r.Addr, 1<<32-1) }, 0x0101, 0xe0},
		"ReadRights":       {func(r regions) []byte { return read(r.w.Key, r.w.Addr, 1) }, 0x0102, 0xe0},
		"ReadMSN":          {fixed(readFPDU(2, readRequest{})), 0x1203, 0xc0},
		"ShortReadRequest": {fixed(fpdu(readHeader(0), x)), 0x0207, 0xc0},
		"StrayResponse":    {fixed(fpdu(header{op: opReadResponse, last: true, stag: sinkSTag(0)}, x)), 0x0206, 0xc0},
	} {
		t.Run(name, func(t *testing.T) {
			qp, remote := open(t, New(&Config{CRC: name == "CRC"}))
			memory := make([]byte, 48)
			var r regions
			_, r.w = qp.register(memory[8:24], verbs.RemoteWrite)
			_, r.r = qp.register(memory[24:40], verbs.RemoteRead)
			qp.recv(make([]byte, 16))
			remote.send(tc.stream(r))
			body := remote.terminate()
			if binary.BigEndian.Uint16(body) != tc.code || body[2] != tc.flags {
				t.Errorf("Terminate %x, want code %04x and flags %02x", body, tc.code, tc.flags)
			}
			if err := qp.Err(); err == nil || !strings.Contains(err.Error(), termText[termCode(tc.code)]) {
				t.Errorf("Err is %v", err)
			}
			if !bytes.Equal(memory, make([]byte, 48)) {
				t.Errorf("memory changed: %x", memory)
			}
		})
	}
}

func TestBadReadResponse(t *testing.T) {
	part := func(stag uint32, offset uint64, n int, last bool) []byte {
		return fpdu(header{op: opReadResponse, stag: stag, offset: offset, last: last}, pattern(n))
	}
	sink := sinkSTag(0)
	for name, frames := range map[string][][]byte{
		"Short":     {part(sink, 0, 15, true)},
		"Empty":     {part(sink, 0, 0, true)},
		"Long":      {part(sink, 0, 17, true)},
		"Gap":       {part(sink, 0, 4, false), part(sink, 8, 8, true)},
		"Repeat":    {part(sink, 0, 8, false), part(sink, 0, 8, true)},
		"OtherRead": {part(sinkSTag(1), 0, 16, true)},
	} {
		t.Run(name, func(t *testing.T) {
			qp, remote := open(t, New(nil))
			qp.post(verbs.SendWR{Op: verbs.OpRead, SGL: [][]byte{make([]byte, 16)}})
			remote.next()
			remote.send(frames...)
			qp.expect(verbs.StatusBadResponse)
			if body := remote.terminate(); body[0] != 0x11 {
				t.Errorf("Terminate %x, want a tagged buffer error", body)
			}
		})
	}
}

func TestReadsBeyondIRD(t *testing.T) {
	qp, remote := open(t, New(&Config{SocketBuffer: 8192, CRC: true}))
	_, r := qp.register(make([]byte, 32<<20), verbs.RemoteRead)
	for msn := range uint32(5) {
		remote.send(readFPDU(msn+1, readRequest{sourceSTag: r.Key, sourceOffset: r.Addr, size: uint32(r.Len)}))
	}
	await(t, qp.Done())
	if body := remote.terminate(); !bytes.HasPrefix(body, unhex("1202c000 002e4141 00000000 00000001 00000005")) {
		t.Errorf("Terminate %x, want one for Read Request 5", body)
	}
}

func TestTerminateNamesTheRead(t *testing.T) {
	qp, remote := open(t, New(nil))
	for range 2 {
		qp.post(verbs.SendWR{Op: verbs.OpRead, SGL: [][]byte{make([]byte, 1)}})
		remote.next()
	}
	second := readHeader(1)
	remote.send((&violation{code: termRights, headers: second.append(nil)}).appendTerminate(nil, false))
	qp.expect(verbs.StatusFlushed)
	qp.expect(verbs.StatusRemoteAccess)
	if err := qp.Err(); !errors.Is(err, verbs.ErrDisconnected) || !strings.Contains(err.Error(), "over a Read: access rights violation") {
		t.Errorf("Err is %v", err)
	}
}

func TestInvalidationStopsAWriteInMidSegment(t *testing.T) {
	qp, s, _ := scripted(t, false)
	target := make([]byte, 16)
	mr, r := qp.register(target, verbs.RemoteWrite)
	frame := fpdu(header{op: opWrite, stag: r.Key, offset: r.Addr, last: true}, pattern(16))
	s.in <- frame[:taggedLen+8]
	s.in <- nil // taken once the first half has been placed
	qp.post(verbs.SendWR{Op: verbs.OpLocalInv, Flags: verbs.Signaled, MR: mr})
	qp.expect(verbs.StatusSuccess)
	s.play(t, frame[taggedLen+8:])
	must(t, qp.Close())
	if want := append(pattern(8), make([]byte, 8)...); !bytes.Equal(target, want) || !strings.Contains(qp.Err().Error(), "invalid STag") {
		t.Errorf("the region holds %x, and Err is %v", target, qp.Err())
	}
}

func TestHandlerThatEndsItsGoroutineEndsTheConnection(t *testing.T) {
	qp, remote := open(t, New(nil))
	_, err := qp.PostRecv(&verbs.RecvWR{Done: func(*verbs.WC) { runtime.Goexit() }})
	must(t, err)
	qp.recv(nil)
	qp.recv(nil)
	remote.send(fpdu(header{op: opSend, msn: 1, last: true}, nil))
	qp.expect(verbs.StatusFlushed)
	qp.expect(verbs.StatusFlushed)
	if _, err := remote.Read(make([]byte, 1)); err != io.EOF {
		t.Errorf("the peer got %v, want the end of the stream", err)
	}
}
