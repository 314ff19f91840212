package iwarp

import (
	"bytes"
	"io"
	"testing"

	"github.com/xprtrdma/xprtrdma/verbs"
)

func TestFramesPerWrite(t *testing.T) {
	qp, s, writes := scripted(t, false)
	defer qp.Close()
	defer s.play(t)
	const frames, frameLen = 32, untaggedLen + 100 + crcLen
	send := verbs.SendWR{Op: verbs.OpSend, SGL: [][]byte{pattern(100)}}

	deferred := send
	deferred.Flags = verbs.Deferred
	for range frames {
		qp.post(deferred)
	}
	qp.Flush(false)
	if n := await(t, writes); n != frames*frameLen {
		t.Errorf("deferred posts: %d frames in the first write, want %d", n/frameLen, frames)
	}

	var calls []byte
	for msn := range uint32(frames) {
		_, err := qp.PostRecv(&verbs.RecvWR{Done: func(*verbs.WC) { _, _ = qp.PostSend(&send) }})
		must(t, err)
		calls = append(calls, fpdu(header{op: opSend, msn: msn + 1, last: true}, nil)...)
	}
	s.in <- calls
	for range 2 { // a batch this large is answered in halves
		if n := await(t, writes); n != frames/2*frameLen {
			t.Errorf("posts by handlers: %d frames in a write, want %d", n/frameLen, frames/2)
		}
	}
}

func TestStalledResponseLetsGoOfItsRegion(t *testing.T) {
	for name, p := range map[string]*Provider{"Raw": New(&Config{SocketBuffer: 8192, CRC: true}), "Portable": portable(&Config{SocketBuffer: 8192})} {
		t.Run(name, func(t *testing.T) {
			qp, remote := open(t, p)
			source := bytes.Repeat([]byte{1}, 32<<20)
			mr, r := qp.register(source, verbs.RemoteRead)
			remote.send(readFPDU(1, readRequest{sourceSTag: r.Key, sourceOffset: r.Addr, size: uint32(r.Len)}))
			remote.next()
			qp.post(verbs.SendWR{Op: verbs.OpLocalInv, Flags: verbs.Signaled, MR: mr})
			qp.expect(verbs.StatusSuccess)
			clear(source)
			for {
				h, payload := remote.next()
				if h.op == opTerminate {
					if !bytes.HasPrefix(payload, unhex("0100e000")) {
						t.Errorf("Terminate %x, want an invalid STag", payload)
					}
					return
				}
				if h.last || bytes.IndexByte(payload, 0) >= 0 {
					t.Fatal("the region was read after its invalidation")
				}
			}
		})
	}
}

func TestResponsesAndRequestsTakeTurns(t *testing.T) {
	qp, remote, _ := respondTo(t, New(&Config{SegmentSize: 64}), usualRequest)
	_, r := qp.register(pattern(100), verbs.RemoteRead)
	var reads [][]byte
	for msn := range uint32(4) {
		qp.post(verbs.SendWR{Op: verbs.OpWrite, SGL: [][]byte{pattern(100)}}) // held until the first FPDU
		reads = append(reads, readFPDU(msn+1, readRequest{sourceSTag: r.Key, sourceOffset: r.Addr, size: 100}))
	}
	remote.send(reads...)
	for i := range 16 {
		if h, _ := remote.next(); h.op != []opcode{opReadResponse, opWrite}[i/2%2] || h.last != (i%2 == 1) {
			t.Fatalf("frame %d is %+v", i, h)
		}
	}
}

func TestPaddedFrameIsShortWithCRC(t *testing.T) {
	qp, remote := open(t, New(&Config{CRC: true}))
	qp.post(verbs.SendWR{Op: verbs.OpWrite, SGL: [][]byte{pattern(4099)}})
	for _, want := range []int{4096, 3} {
		if h, _ := remote.next(); h.payload != want {
			t.Errorf("a segment of %d bytes, want %d", h.payload, want)
		}
	}
}

func TestCompletedSendsSurviveClose(t *testing.T) {
	qp, remote := open(t, New(&Config{SocketBuffer: 200 << 10}))
	data := pattern(160 << 10) // fits the two sockets' buffers, but not the receiver's alone
	qp.post(verbs.SendWR{Op: verbs.OpSend, Flags: verbs.Signaled, SGL: [][]byte{data}})
	qp.expect(verbs.StatusSuccess)
	must(t, qp.Close())
	var got []byte
	for len(got) < len(data) {
		remote.send(emptyWrite) // a closed socket would answer with a reset
		_, payload := remote.next()
		got = append(got, payload...)
	}
	if _, err := remote.Read(make([]byte, 1)); err != io.EOF || !bytes.Equal(got, data) {
		t.Errorf("the stream ends with %v; intact: %v", err, bytes.Equal(got, data))
	}
}

func TestCloseWithAStalledPeer(t *testing.T) {
	qp, remote := open(t, New(&Config{SocketBuffer: 8192}))
	qp.post(verbs.SendWR{Op: verbs.OpWrite, SGL: [][]byte{make([]byte, 32<<20)}})
	remote.next()
	must(t, qp.Close())
	qp.expect(verbs.StatusFlushed)
}
