package iwarp

import (
	"bytes"
	"encoding/hex"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/sock"
	"github.com/xprtrdma/xprtrdma/verbs"
)

const patience = 30 * time.Second

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func await[T any](t testing.TB, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(patience):
		t.Fatal("timed out")
		panic("unreachable")
	}
}

func unhex(s string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
	if err != nil {
		panic(err)
	}
	return b
}

func pattern(n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(1 + i%251)
	}
	return b
}

func fpdu(h header, payload []byte) []byte {
	h.payload = len(payload)
	return appendFPDU(nil, &h, payload, true)
}

func readFPDU(msn uint32, r readRequest) []byte {
	return fpdu(header{op: opReadRequest, last: true, msn: msn}, r.append(nil))
}

var emptyWrite = fpdu(header{op: opWrite, last: true, stag: 1}, nil)

// A local is the queue pair under test.
type local struct {
	verbs.QP
	t   testing.TB
	wcs chan verbs.WC
}

func newLocal(t testing.TB, qp verbs.QP) local { return local{qp, t, make(chan verbs.WC, 256)} }

func (l local) done(wc *verbs.WC) { l.wcs <- *wc }

func (l local) post(wr verbs.SendWR) {
	l.t.Helper()
	wr.Done = l.done
	_, err := l.PostSend(&wr)
	must(l.t, err)
}

func (l local) recv(buf []byte) {
	l.t.Helper()
	_, err := l.PostRecv(&verbs.RecvWR{Buf: buf, Done: l.done})
	must(l.t, err)
}

func (l local) register(buf []byte, access verbs.Access) (verbs.MR, verbs.Region) {
	l.t.Helper()
	mr, err := l.AllocMR()
	must(l.t, err)
	region, err := mr.Map(buf, access)
	must(l.t, err)
	l.post(verbs.SendWR{Op: verbs.OpRegMR, MR: mr})
	return mr, region
}

func (l local) expect(status verbs.Status) verbs.WC {
	l.t.Helper()
	wc := await(l.t, l.wcs)
	if wc.Status != status {
		l.t.Fatalf("status %v, want %v (%v)", wc.Status, status, l.Err())
	}
	return wc
}

// A peer is the other end, driven by hand.
type peer struct {
	net.Conn
	t   testing.TB
	crc bool
}

func newPeer(t testing.TB, conn net.Conn) *peer {
	t.Cleanup(func() { conn.Close() })
	must(t, conn.SetDeadline(time.Now().Add(patience)))
	return &peer{Conn: conn, t: t}
}

func (p *peer) send(frames ...[]byte) {
	p.t.Helper()
	_, err := p.Write(bytes.Join(frames, nil))
	must(p.t, err)
}

func (p *peer) take(n int) []byte {
	p.t.Helper()
	b := make([]byte, n)
	_, err := io.ReadFull(p, b)
	must(p.t, err)
	return b
}

func (p *peer) next() (header, []byte) {
	p.t.Helper()
	b := p.take(2)
	b = append(b, p.take(fpduLen(b)-2)...)
	var h header
	if code := h.parse(b); code != termNone || p.crc && !crcMatches(b) {
		p.t.Fatalf("bad FPDU %.40x", b)
	}
	return h, b[h.len():][:h.payload]
}

// terminate skips to the Terminate, returns its body, and checks that it is last.
func (p *peer) terminate() []byte {
	p.t.Helper()
	for {
		if h, body := p.next(); h.op == opTerminate {
			if _, err := p.Read(make([]byte, 1)); err != io.EOF {
				p.t.Errorf("after the Terminate: %v, want the end of the stream", err)
			}
			return body
		}
	}
}

func listen(t testing.TB, p *Provider) verbs.Listener {
	l, err := p.Listen(t.Context(), "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

func dialPeer(t testing.TB, l verbs.Listener) *peer {
	conn, err := net.Dial("tcp", l.Info().LocalAddr.String())
	must(t, err)
	return newPeer(t, conn)
}

var (
	usualParam   = verbs.ConnParam{ResponderResources: 4, InitiatorDepth: 4}
	usualRequest = mpaFrame{revision: 2, enhanced: true, peerToPeer: true, rtr: rtrWrite, ird: 4, ord: 4}
)

func accept(t testing.TB, l verbs.Listener) local {
	request, err := l.Accept(t.Context())
	must(t, err)
	qp, err := request.Open(verbs.QPConfig{})
	must(t, err)
	t.Cleanup(func() { qp.Close() })
	must(t, qp.Connect(t.Context(), usualParam))
	return newLocal(t, qp)
}

// respondTo has a provider answer a hand-driven initiator's request.
func respondTo(t testing.TB, p *Provider, request mpaFrame) (local, *peer, *mpaFrame) {
	l := listen(t, p)
	remote := dialPeer(t, l)
	remote.send(request.append(nil, requestKey))
	qp := accept(t, l)
	reply, err := readMPA(remote, replyKey)
	must(t, err)
	remote.crc = reply.crc
	return qp, remote, reply
}

// open returns a responder that has had its ready-to-receive message.
func open(t testing.TB, p *Provider) (local, *peer) {
	qp, remote, _ := respondTo(t, p, usualRequest)
	remote.send(emptyWrite)
	return qp, remote
}

// resolve returns a queue pair whose TCP connection goes to a hand-driven peer.
func resolve(t testing.TB, p *Provider) (local, *peer) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer l.Close()
	qp, err := p.Resolve(t.Context(), l.Addr().String(), verbs.QPConfig{})
	must(t, err)
	t.Cleanup(func() { qp.Close() })
	conn, err := l.Accept()
	must(t, err)
	return newLocal(t, qp), newPeer(t, conn)
}

// A script is a connection whose reads return what the test sends to in.
type script struct {
	net.Conn
	in     chan []byte
	rest   []byte
	closed chan struct{}
}

func (s *script) Read(p []byte) (int, error) {
	for len(s.rest) == 0 {
		var ok bool
		if s.rest, ok = <-s.in; !ok {
			return 0, io.EOF
		}
	}
	n := copy(p, s.rest)
	s.rest = s.rest[n:]
	return n, nil
}

func (*script) Write(p []byte) (int, error)     { return len(p), nil }
func (*script) SetDeadline(time.Time) error     { return nil }
func (*script) SetReadDeadline(time.Time) error { return nil }
func (*script) LocalAddr() net.Addr             { return new(net.TCPAddr) }
func (*script) RemoteAddr() net.Addr            { return new(net.TCPAddr) }
func (s *script) Close() error                  { close(s.closed); return nil }

// play ends the stream after one read for each chunk, and waits for the hang-up.
func (s *script) play(t testing.TB, chunks ...[]byte) {
	for _, c := range chunks {
		s.in <- c
	}
	close(s.in)
	await(t, s.closed)
}

// An instantSocket takes every write whole, and counts them.
type instantSocket struct {
	sock.Socket
	writes chan int
}

func (s instantSocket) TryWrite(pieces [][]byte) (n int, err error) {
	for _, p := range pieces {
		n += len(p)
	}
	select {
	case s.writes <- n:
	default:
	}
	return n, nil
}

// scripted returns a connected responder that may send at once.
func scripted(t testing.TB, crc bool) (local, *script, <-chan int) {
	s := &script{in: make(chan []byte), closed: make(chan struct{})}
	writes := make(chan int, 64)
	p := New(&Config{CRC: crc})
	p.newSocket = func(c net.Conn, _ bool) sock.Socket { return instantSocket{sock.Portable(c), writes} }
	q := p.newQP(s, s, verbs.QPConfig{}, &usualRequest)
	must(t, q.Connect(t.Context(), usualParam))
	q.release()
	return newLocal(t, q), s, writes
}

// connectTo returns a connected queue pair, or why there is none.
func connectTo(t testing.TB, p *Provider, addr string, cfg verbs.QPConfig) (verbs.QP, error) {
	qp, err := p.Resolve(t.Context(), addr, cfg)
	if err != nil {
		return nil, err
	}
	t.Cleanup(func() { qp.Close() })
	return qp, qp.Connect(t.Context(), usualParam)
}

// pair connects p to l.
func pair(t testing.TB, p *Provider, l verbs.Listener, cfg verbs.QPConfig) (client, server local) {
	dialled := make(chan verbs.QP, 1)
	go func() {
		qp, err := connectTo(t, p, l.Info().LocalAddr.String(), cfg)
		if err != nil {
			t.Error(err)
			l.Close()
		}
		dialled <- qp
	}()
	server = accept(t, l)
	return newLocal(t, await(t, dialled)), server
}
