package iwarp

import (
	"bytes"
	"math/rand/v2"
	"net"
	"testing"

	"github.com/xprtrdma/xprtrdma/internal/sock"
	"github.com/xprtrdma/xprtrdma/verbs"
)

// A narrowSocket has the segments of a 1500-byte link, and checks that each
// record of a batch is whole FPDUs that fit one.
type narrowSocket struct {
	sock.Segmenter
	t testing.TB
}

const ethernetMSS = 1448

func (narrowSocket) MSS() int { return ethernetMSS }

func (s narrowSocket) TryWriteRecords(pieces [][]byte, records []sock.Record) (int, error) {
	var from sock.Record
	for _, to := range records {
		record := bytes.Join(pieces[from.Pieces:to.Pieces], nil)
		if len(record) != to.Bytes-from.Bytes || len(record) > ethernetMSS {
			s.t.Errorf("a record of %d bytes, from %+v to %+v", len(record), from, to)
		}
		for len(record) >= 2 && fpduLen(record) <= len(record) {
			record = record[fpduLen(record):]
		}
		if len(record) > 0 {
			s.t.Errorf("the record that ends at %+v ends inside an FPDU", to)
		}
		from = to
	}
	return s.Segmenter.TryWriteRecords(pieces, records)
}

func narrow(t testing.TB, cfg *Config) *Provider {
	p := New(cfg)
	p.newSocket = func(c net.Conn, noPolling bool) sock.Socket {
		tcp, ok := sock.New(c, noPolling).(sock.Segmenter)
		if !ok {
			t.Skip("this system cannot choose where segments start")
		}
		return narrowSocket{tcp, t}
	}
	return p
}

// The socket buffer is small, so that many writes are cut short.
func TestFramesFitSegments(t *testing.T) {
	for _, crc := range []bool{false, true} {
		qp, remote := open(t, narrow(t, &Config{CRC: crc, SocketBuffer: 16 << 10}))
		random := rand.New(rand.NewPCG(1, 2))
		data := pattern(300 << 10)
		var want, got []byte
		for range 100 {
			p := data[:1+random.IntN([]int{200, 3000, len(data)}[random.IntN(3)])]
			want = append(want, p...)
			qp.post(verbs.SendWR{Op: []verbs.Opcode{verbs.OpSend, verbs.OpWrite}[random.IntN(2)], Flags: verbs.Deferred,
				SGL: [][]byte{p[:len(p)/3], p[len(p)/3:]}})
		}
		qp.Flush(false)
		longest := 0
		for len(got) < len(want) {
			h, payload := remote.next()
			got, longest = append(got, payload...), max(longest, h.len()+h.payload+h.trailerLen())
		}
		if longest != ethernetMSS || !bytes.Equal(got, want) {
			t.Errorf("CRC %t: the longest FPDU has %d bytes; intact: %t", crc, longest, bytes.Equal(got, want))
		}
	}
}

func TestOwnKindGetsLargeFrames(t *testing.T) {
	hello := fpdu(header{op: opWrite, last: true, stag: emptySTag, offset: greeting}, nil)
	check := func(side string, qp local, remote *peer) {
		if h, _ := remote.next(); h.offset != greeting {
			t.Errorf("the %s opens with %+v", side, h)
		}
		qp.recv(nil)
		remote.send(fpdu(header{op: opSend, msn: 1, last: true}, nil))
		qp.expect(verbs.StatusSuccess) // so the greeting has been read
		qp.post(verbs.SendWR{Op: verbs.OpWrite, SGL: [][]byte{pattern(maxSegment)}})
		h, _ := remote.next()
		for h.payload == 0 {
			h, _ = remote.next()
		}
		if h.payload != maxSegment {
			t.Errorf("the %s sends %d bytes in a frame", side, h.payload)
		}
	}
	qp, remote, _ := respondTo(t, narrow(t, nil), usualRequest)
	remote.send(hello)
	check("responder", qp, remote)

	qp, remote = resolve(t, narrow(t, nil))
	remote.send(usualRequest.append(nil, replyKey))
	must(t, qp.Connect(t.Context(), usualParam))
	remote.take(mpaHeaderLen + enhancedLen)
	remote.send(hello)
	check("initiator", qp, remote)
}

func TestEmptyMessagesAvoidSTagZero(t *testing.T) {
	qp, remote := open(t, New(nil))
	qp.post(verbs.SendWR{Op: verbs.OpWrite})
	qp.post(verbs.SendWR{Op: verbs.OpRead})
	write, _ := remote.next()
	_, body := remote.next()
	remote.send(readFPDU(1, readRequest{}))
	response, _ := remote.next()
	if read := parseReadRequest(body); write.stag == 0 || read.sourceSTag == 0 || read.sinkSTag == 0 || response.stag == 0 {
		t.Errorf("a Write %+v, a Read %+v and a Read Response %+v", write, read, response)
	}
}
