package stream_test

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// The tests speak a little NFSv3, so that they can use the real binding.
const (
	nfsProgram = 100003
	procNull   = 0
	procRead   = 6
	procWrite  = 7
	procRemove = 12

	readHeader = rpcmsg.MinReplyLen + 20 // up to a READ's data, with no attributes
)

func words(values ...uint32) (b []byte) {
	for _, v := range values {
		b = binary.BigEndian.AppendUint32(b, v)
	}
	return b
}

func opaque(data []byte) []byte {
	return slices.Concat(words(uint32(len(data))), data, rpcmsg.Padding(len(data)))
}

func pattern(n int) []byte {
	period := make([]byte, 251)
	for i := range period {
		period[i] = byte(1 + i)
	}
	return bytes.Repeat(period, n/len(period)+1)[:n:n]
}

func xidOf(msg []byte) uint32 { return binary.BigEndian.Uint32(msg) }

func callTo(program, xid, proc uint32, args ...[]byte) []byte {
	h := rpcmsg.Call{XID: xid, Method: rpcmsg.Method{Program: program, Version: 3, Procedure: proc}}
	return append(h.Append(nil), slices.Concat(args...)...)
}

var handle = opaque([]byte("handle"))

func null(xid uint32) []byte { return callTo(nfsProgram, xid, procNull) }

func remove(xid uint32) []byte {
	return callTo(nfsProgram, xid, procRemove, handle, opaque([]byte("name")))
}

func read(xid uint32, count int) []byte {
	return callTo(nfsProgram, xid, procRead, handle, words(0, 0, uint32(count)))
}

func write(xid uint32, count int) []byte {
	return callTo(nfsProgram, xid, procWrite, handle, words(0, 0, uint32(count), 0), opaque(pattern(count)))
}

func success(xid uint32, results ...[]byte) []byte {
	return append(rpcmsg.AppendAccepted(nil, xid, rpcmsg.Success), slices.Concat(results...)...)
}

func refusal(xid, stat uint32) []byte { return rpcmsg.AppendAccepted(nil, xid, stat) }

// answer is the server's logic on whole messages. A WRITE fails unless it is,
// to the byte, one that write made.
func answer(call []byte) []byte {
	xid := xidOf(call)
	switch at := rpcmsg.MinCallLen + len(handle) + 8; rpcmsg.MethodOf(call).Procedure {
	case procRead:
		count := binary.BigEndian.Uint32(call[at:])
		return success(xid, words(0, 0, count, 1), opaque(pattern(int(count))))
	case procWrite:
		if !bytes.Equal(call, write(xid, int(binary.BigEndian.Uint32(call[at:])))) {
			return refusal(xid, rpcmsg.GarbageArgs)
		}
	}
	return success(xid)
}

// native is answer as a handler, which gives a READ's data as a payload.
func native(_ context.Context, req *xprt.Request, resp *xprt.Response) {
	call := slices.Clone(req.Msg)
	for _, p := range slices.Backward(req.Payloads) {
		call = slices.Insert(call, p.Position, slices.Concat(p.Data, rpcmsg.Padding(len(p.Data)))...)
	}
	resp.Msg = answer(call)
	if rpcmsg.MethodOf(call).Procedure == procRead {
		data := resp.Msg[readHeader:][:binary.BigEndian.Uint32(resp.Msg[readHeader-4:])]
		resp.Msg, resp.Payloads = resp.Msg[:readHeader], append(resp.Payloads, xprt.Payload{Position: readHeader, Data: data})
	}
}

// sizes lie around the padding, the inline threshold and the pools' classes.
var sizes = []int{0, 1, 3, 4, 400, 1025, 3600, 3999, 4000, 4096, 4097, 8000, 8100, 8193, 65537, 1<<20 - 1, 1 << 20}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// A wire is a record-marked connection.
type wire struct {
	net.Conn
	records *record.Reader
}

func newWire(c net.Conn) *wire { return &wire{c, record.NewReader(c, 1<<25)} }

func (w *wire) send(msg []byte) error {
	mark := record.Mark(len(msg))
	_, err := w.Write(append(mark[:], msg...))
	return err
}

func (w *wire) next() ([]byte, error) {
	rec, err := w.records.Next()
	if err != nil {
		return nil, err
	}
	return rec.B, nil
}

func (w *wire) expect(t *testing.T, want []byte) {
	t.Helper()
	if got, err := w.next(); err != nil || !bytes.Equal(got, want) {
		t.Fatalf("got %d bytes, %.64x, %v; want %d bytes, %.64x", len(got), got, err, len(want), want)
	}
}

func (w *wire) put(t *testing.T, msg []byte) {
	t.Helper()
	if err := w.send(msg); err != nil {
		t.Fatal(err)
	}
}

func (w *wire) exchange(t *testing.T, call, want []byte) {
	t.Helper()
	w.put(t, call)
	w.expect(t, want)
}

func (w *wire) expectEnd(t *testing.T) {
	t.Helper()
	if got, err := w.next(); err == nil {
		t.Fatalf("got %x; want the connection to end", got)
	}
}

// serveSerially runs one call at a time on each connection, and writes its
// replies in two fragments and three Writes.
func serveSerially(t testing.TB, l net.Listener, logic func(call []byte) []byte) {
	var running sync.WaitGroup
	t.Cleanup(func() {
		l.Close()
		running.Wait()
	})
	running.Go(func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			running.Go(func() {
				defer c.Close()
				for w := newWire(c); ; {
					call, err := w.next()
					if err != nil {
						return
					}
					reply := logic(call)
					out := slices.Concat(words(5), reply[:5], words(1<<31|uint32(len(reply)-5)), reply[5:])
					if _, err := (&net.Buffers{out[:2], out[2:11], out[11:]}).WriteTo(struct{ io.Writer }{c}); err != nil {
						return
					}
				}
			})
		}
	})
}

// A fabric is a private RDMA network with one listener.
type fabric struct {
	verbs.Provider
	listener verbs.Listener
	addr     string
}

func newFabric(t testing.TB) *fabric {
	p := memlink.New()
	l := must(xprt.Listen(t.Context(), p, "192.0.2.1:20049"))
	return &fabric{p, l, l.Info().LocalAddr.String()}
}

func (f *fabric) dial(t testing.TB, cfg *xprt.Config) *xprt.Client {
	c := must(xprt.Dial(t.Context(), f, f.addr, cmp.Or(cfg, &xprt.Config{InlineSize: 8192})))
	t.Cleanup(func() { c.Close() })
	return c
}

func (f *fabric) listen(t testing.TB, cfg *stream.Config) *stream.Listener {
	l := stream.Listen(f.listener, cfg)
	t.Cleanup(func() { l.Close() })
	return l
}

func (f *fabric) serve(t testing.TB, h xprt.Handler) *xprt.Server {
	s := &xprt.Server{Handler: h}
	background(t, s, func() error { return s.Serve(f.listener) })
	return s
}

func background(t testing.TB, s io.Closer, serve func() error) {
	ended := make(chan error)
	go func() { ended <- serve() }()
	t.Cleanup(func() {
		s.Close()
		if err := <-ended; !errors.Is(err, xprt.ErrServerClosed) {
			t.Errorf("Serve: %v", err)
		}
	})
}

func listenTCP(t testing.TB) net.Listener {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { l.Close() })
	return l
}

func serveTCP(t testing.TB, s *stream.Server) (addr string) {
	l := listenTCP(t)
	background(t, s, func() error { return s.Serve(l) })
	return l.Addr().String()
}

func dialTCP(t testing.TB, addr string) *wire {
	c := must(net.Dial("tcp", addr))
	t.Cleanup(func() { c.Close() })
	return newWire(c)
}

func accept(t testing.TB, l net.Listener) *wire {
	c := must(l.Accept())
	t.Cleanup(func() { c.Close() })
	return newWire(c)
}

// A pending is a call in flight.
type pending chan outcome

type outcome struct {
	msg []byte
	err error
}

func start(t *testing.T, c *xprt.Client, call []byte) pending {
	p := make(pending, 1)
	err := c.Start(t.Context(), &xprt.Call{Msg: call}, func(reply *xprt.Reply, err error) {
		if err == nil {
			p <- outcome{msg: bytes.Clone(reply.Msg)}
			reply.Release()
		} else {
			p <- outcome{err: err}
		}
	})
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func (p pending) expect(t *testing.T, want []byte) {
	t.Helper()
	if got := <-p; got.err != nil || !bytes.Equal(got.msg, want) {
		t.Fatalf("got %x, %v; want %x", got.msg, got.err, want)
	}
}

// checkChunks moves data both ways as Linux's client does, by Read and Write chunks.
func checkChunks(t *testing.T, c *xprt.Client) {
	t.Helper()
	for _, size := range sizes {
		xid := c.NextXID()
		msg := write(xid, size)
		msg = msg[:len(msg)-rpcmsg.Padded(size)]
		reply := must(c.RoundTrip(t.Context(), &xprt.Call{Msg: msg, Payloads: []xprt.Payload{{Position: len(msg), Data: pattern(size)}}}))
		if !bytes.Equal(reply.Msg, success(xid)) {
			t.Fatalf("a WRITE of %d bytes got %x", size, reply.Msg)
		}
		reply.Release()

		reply = must(c.RoundTrip(t.Context(), &xprt.Call{Msg: read(c.NextXID(), size), Sinks: [][]byte{make([]byte, size)}}))
		data, next, err := reply.Payload(0, readHeader-4)
		if err != nil || next != len(reply.Msg) || !bytes.Equal(data, pattern(size)) {
			t.Fatalf("a READ of %d bytes got %d, %v", size, len(data), err)
		}
		if size >= 8192 && len(reply.Placed[0]) != size {
			t.Fatalf("%d of a READ's %d bytes went to its Write chunk", len(reply.Placed[0]), size)
		}
		reply.Release()
	}
}

// checkRecords moves data both ways in whole messages.
func checkRecords(t *testing.T, w *wire) {
	t.Helper()
	for _, size := range sizes {
		w.exchange(t, write(1, size), success(1)) // an XID can be used again at once
		w.exchange(t, read(1, size), answer(read(1, size)))
	}
}
