//go:build ibv && cgo && linux

package ibv

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"errors"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/verbs"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func alloc(t *testing.T, p *Provider, size int) []byte {
	t.Helper()
	b, err := p.Alloc(size)
	must(t, err)
	t.Cleanup(func() { p.Free(b) })
	return b
}

func randomize(b []byte) []byte {
	rand.Read(b)
	return b
}

// An end is a queue pair whose completions go to a channel.
type end struct {
	verbs.QP
	t    *testing.T
	wcs  chan verbs.WC
	done func(*verbs.WC)
}

func newEnd(t *testing.T, q verbs.QP) *end {
	e := &end{QP: q, t: t, wcs: make(chan verbs.WC, 2*defaultDepth)}
	e.done = func(wc *verbs.WC) { e.wcs <- *wc }
	t.Cleanup(func() { q.Close() })
	return e
}

// connect returns both ends of a connection. before runs on the client's first.
func connect(t *testing.T, p *Provider, listenOn, host string, before ...func(*end)) (client, server *end) {
	t.Helper()
	return connectWith(t, p, listenOn, host, verbs.QPConfig{}, before...)
}

// connectWith is connect with settings for the server.
func connectWith(t *testing.T, p *Provider, listenOn, host string, cfg verbs.QPConfig, before ...func(*end)) (client, server *end) {
	t.Helper()
	l, err := p.Listen(t.Context(), listenOn)
	must(t, err)
	defer l.Close()
	q, err := p.Resolve(t.Context(), net.JoinHostPort(host, strconv.Itoa(int(l.Info().LocalAddr.Port()))), verbs.QPConfig{})
	must(t, err)
	client = newEnd(t, q)
	for _, f := range before {
		f(client)
	}
	param := verbs.ConnParam{ResponderResources: 4, InitiatorDepth: 4}
	result := make(chan error, 1)
	go func() { result <- client.Connect(t.Context(), param) }()
	r, err := l.Accept(t.Context())
	must(t, err)
	q, err = r.Open(cfg)
	must(t, err)
	server = newEnd(t, q)
	must(t, errors.Join(server.Connect(t.Context(), param), <-result))
	return client, server
}

func (e *end) post(wr *verbs.SendWR) {
	wr.Done = e.done
	if _, err := e.PostSend(wr); err != nil {
		e.t.Fatal(err)
	}
}

func (e *end) receive(buf []byte) {
	if _, err := e.PostRecv(&verbs.RecvWR{Buf: buf, Done: e.done}); err != nil {
		e.t.Fatal(err)
	}
}

func (e *end) wait() verbs.WC {
	wc := <-e.wcs
	if wc.Status != verbs.StatusSuccess {
		e.t.Fatalf("%v: %v", wc.Status, e.Err())
	}
	return wc
}

func (e *end) do(wr *verbs.SendWR) verbs.WC {
	wr.Flags |= verbs.Signaled
	e.post(wr)
	return e.wait()
}

func (e *end) expose(buf []byte, access verbs.Access) verbs.Region {
	m, err := e.AllocMR()
	must(e.t, err)
	r, err := m.Map(buf, access)
	must(e.t, err)
	e.do(&verbs.SendWR{Op: verbs.OpRegMR, MR: m})
	return r
}

func rdma(op verbs.Opcode, r verbs.Region, buf []byte) *verbs.SendWR {
	return &verbs.SendWR{Op: op, RemoteKey: r.Key, RemoteAddr: r.Addr, SGL: [][]byte{buf}}
}

func TestDevices(t *testing.T) {
	d := findTarget(t)
	list, err := Devices()
	must(t, err)
	if !slices.ContainsFunc(list, func(dev Device) bool {
		return dev.Name == d.name && dev.Err == nil && dev.Active && (dev.Link == "iWARP") == d.iwarp
	}) {
		t.Errorf("%s is not among %+v", d.name, list)
	}
}

func TestSettings(t *testing.T) {
	d := findTarget(t)
	p := New(&Config{
		Source: netip.MustParseAddr(d.host), NoPolling: true,
		TrafficClass: 104, ACKTimeout: time.Second, CompletionVectors: []int{0},
	})
	client, server := connect(t, p, ":0", d.host)
	server.receive(nil)
	client.do(&verbs.SendWR{})
	server.wait()

	_, err := New(&Config{CompletionVectors: []int{9999}}).Resolve(t.Context(), d.anyPort(), verbs.QPConfig{})
	wantError(t, err, nil, "9999", d.name)
}

// Once its arenas are registered, a call with a chunk allocates nothing, and
// with windows it registers nothing either.
func TestFastPath(t *testing.T) {
	eachMode(t, func(t *testing.T, d target, p *Provider) {
		buf := alloc(t, p, 8192)
		client, server := connect(t, p, d.anyPort(), d.host)
		m, err := client.AllocMR()
		must(t, err)
		recv := &verbs.RecvWR{Buf: buf[:512], Done: server.done}
		call := &verbs.SendWR{Op: verbs.OpRegMR, MR: m, Next: &verbs.SendWR{SGL: [][]byte{buf[512:1024]}}}
		invalidate := &verbs.SendWR{Op: verbs.OpLocalInv, MR: m}
		windows := client.Info().Registration == "windows"
		var grew int64
		allocs := testing.AllocsPerRun(50, func() {
			before := memlock.locked.Load()
			_, err1 := server.PostRecv(recv)
			_, err2 := m.Map(buf[4096:], verbs.RemoteWrite)
			must(t, cmp.Or(err1, err2))
			grew = memlock.locked.Load() - before
			client.post(call)
			server.wait()
			if emulated := client.do(invalidate).Flags&verbs.Emulated != 0; emulated == windows {
				t.Fatalf("LOCAL_INV is emulated: %v", emulated)
			}
			m.Unmap()
		})
		if allocs != 0 && !race.Enabled || (grew == 0) != windows {
			t.Errorf("a call makes %v allocations and registers %d bytes", allocs, grew)
		}
	})
}

func TestDeferredChainsShareACall(t *testing.T) {
	d := findTarget(t)
	client, _ := connect(t, New(&Config{NoPolling: true}), d.anyPort(), d.host)
	before := runtime.NumCgoCall()
	for range 32 {
		client.post(&verbs.SendWR{Op: verbs.OpWrite, Flags: verbs.Deferred})
	}
	client.Flush(false)
	// The pollers and the connection manager may make their first calls meanwhile.
	if n := runtime.NumCgoCall() - before; n > 16 {
		t.Errorf("32 chains took %d cgo calls", n)
	}
	client.do(&verbs.SendWR{Op: verbs.OpWrite})
}

func TestReadOnlyMemory(t *testing.T) {
	eachMode(t, func(t *testing.T, d target, p *Provider) {
		source, err := unix.Mmap(-1, 0, 4*maxCopy, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		must(t, err)
		t.Cleanup(func() { must(t, unix.Munmap(source)) })
		must(t, unix.Mprotect(randomize(source), unix.PROT_READ))
		client, server := connect(t, p, d.anyPort(), d.host)
		read, sent := make([]byte, len(source)), make([]byte, len(source))
		server.do(rdma(verbs.OpRead, client.expose(source, verbs.RemoteRead), read))
		server.receive(sent)
		client.do(&verbs.SendWR{SGL: [][]byte{source}})
		server.wait()
		if !bytes.Equal(read, source) || !bytes.Equal(sent, source) {
			t.Error("the bytes differ")
		}
	})
}

// Once a later request has completed, an earlier one's buffer may change. siw
// alone would still be sending from it.
func TestBufferIsFreeAfterLaterCompletion(t *testing.T) {
	d, p := findTarget(t), New(nil)
	source, target := alloc(t, p, maxCopy/2), make([]byte, maxCopy/2)
	client, server := connect(t, p, d.anyPort(), d.host)
	r := server.expose(target, verbs.RemoteWrite)
	for range 20 {
		want := bytes.Clone(randomize(source))
		server.receive(nil)
		wr := rdma(verbs.OpWrite, r, source)
		wr.Next = &verbs.SendWR{Flags: verbs.Signaled, Done: func(*verbs.WC) { clear(source); client.wcs <- verbs.WC{} }}
		client.post(wr)
		client.wait()
		if server.wait(); !bytes.Equal(target, want) {
			t.Fatal("the Write carried bytes from after its completion")
		}
	}
}

// On an iWARP card a large sink of a Read is open to the peer only until it completes.
// A small one is never open, and is copied.
func TestKeyedSink(t *testing.T) {
	d, p := findTarget(t), New(&Config{NoWindows: true})
	sink, source := alloc(t, p, maxCopy+1), randomize(make([]byte, maxCopy+1))
	client, server := connect(t, p, d.anyPort(), d.host)
	r := server.expose(source, verbs.RemoteRead)
	client.QP.(*qp).dev.sinkNeedsKey = true
	for _, size := range []int{len(sink), 5000} {
		clear(sink)
		before := memlock.locked.Load()
		client.do(rdma(verbs.OpRead, r, sink[:size]))
		if left := memlock.locked.Load() - before; (left == 0) != (size > maxCopy) || !bytes.Equal(sink[:size], source[:size]) {
			t.Errorf("after a Read of %d bytes, %d stay registered; the data is right: %v", size, left, bytes.Equal(sink[:size], source[:size]))
		}
	}
}

// A key that is mapped before Connect keeps the Receives posted before it, and
// does not work on another connection.
func TestEarlyKey(t *testing.T) {
	eachMode(t, func(t *testing.T, d target, p *Provider) {
		var r verbs.Region
		in, exposed := make([]byte, 8), make([]byte, 8)
		client, server := connect(t, p, d.anyPort(), d.host, func(e *end) {
			e.receive(in)
			m, err := e.AllocMR()
			must(t, err)
			r, err = m.Map(exposed, verbs.RemoteRead)
			must(t, err)
		})
		server.do(&verbs.SendWR{SGL: [][]byte{[]byte("received")}})
		if client.wait(); string(in) != "received" {
			t.Errorf("got %q", in)
		}
		server.do(rdma(verbs.OpRead, r, make([]byte, 8)))

		_, other := connect(t, p, d.anyPort(), d.host)
		wr := rdma(verbs.OpRead, r, make([]byte, 8))
		wr.Flags = verbs.Signaled
		other.post(wr)
		if wc := <-other.wcs; wc.Status == verbs.StatusSuccess {
			t.Error("the key works on another connection")
		}
	})
}

// On siw a responder sends only once the initiator has, or has had time to read the MPA reply.
func TestResponderHoldsBack(t *testing.T) {
	d, p := findTarget(t), New(nil)
	if !d.siw {
		t.Skip("only siw needs the provider to hold back for it")
	}
	t.Run("ForAWhile", func(t *testing.T) {
		start := time.Now()
		client, server := connect(t, p, d.anyPort(), d.host, func(e *end) { e.receive(nil) })
		server.post(&verbs.SendWR{})
		if client.wait(); time.Since(start) < maxHold {
			t.Errorf("the Send arrived %v after the dial, want at least %v", time.Since(start), maxHold)
		}
	})
	t.Run("UntilItReceives", func(t *testing.T) {
		client, server := connect(t, p, d.anyPort(), d.host, func(e *end) { e.receive(nil) })
		q := server.QP.(*qp)
		q.mu.Lock()
		q.sq.holdUntil = time.Now().Add(time.Hour)
		q.mu.Unlock()
		server.expose(make([]byte, 8), verbs.RemoteRead) // This sends nothing, and so does not wait.
		server.receive(nil)
		server.post(&verbs.SendWR{Flags: verbs.Signaled})
		client.post(&verbs.SendWR{})
		if first, second := server.wait().Op, server.wait().Op; first != verbs.OpRecv || second != verbs.OpSend {
			t.Errorf("the server completed a %v and then a %v, want its Receive before its Send", first, second)
		}
		client.wait()
	})
}

// inUnprivilegedChild runs the test again in a process that the memlock limit
// binds, and reports whether this is that process.
func inUnprivilegedChild(t *testing.T) bool {
	const env = "IBV_TEST_CHILD"
	if os.Getenv(env) != "" {
		return true
	}
	cmd := exec.Command("/proc/self/exe", "-test.run", "^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), env+"=1")
	if os.Getuid() == 0 {
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	}
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("%v:\n%s", err, out)
	}
	return false
}

func TestMemlock(t *testing.T) {
	if findTarget(t); !inUnprivilegedChild(t) {
		return
	}
	const limit, size = 2 << 20, 256 << 10
	must(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: limit}))
	eachMode(t, func(t *testing.T, d target, p *Provider) {
		var sources [][]byte
		for range 3 * limit / size {
			sources = append(sources, randomize(alloc(t, p, size)))
		}
		huge, target := alloc(t, p, 2*limit), make([]byte, size)
		client, server := connect(t, p, d.anyPort(), d.host)
		r := client.expose(target, verbs.RemoteWrite)

		// Requests that do not fit together take turns.
		for _, source := range sources {
			wr := rdma(verbs.OpWrite, r, source)
			wr.Flags = verbs.Deferred
			server.post(wr)
		}
		// And a little of an arena that cannot be registered whole still works.
		server.do(rdma(verbs.OpRead, client.expose(target, verbs.RemoteRead), huge[:size]))
		if !bytes.Equal(huge[:size], sources[len(sources)-1]) {
			t.Error("the last Write did not arrive")
		}

		m, err := client.AllocMR()
		must(t, err)
		_, err = m.Map(huge, verbs.RemoteRead)
		wantError(t, err, syscall.ENOMEM, "register 4194304 bytes", "limit is 2048 KiB", "ulimit -l")

		server.post(&verbs.SendWR{SGL: [][]byte{huge}})
		if wc := <-server.wcs; wc.Status != verbs.StatusLocalProtection {
			t.Errorf("a Send larger than the limit ends with %v", wc.Status)
		}
		wantError(t, server.Err(), syscall.ENOMEM, "limit is 2048 KiB")
	})
}

// A short Write and a Send of 16 bytes are posted apart, for cxgb4's sake. The
// empty Write after them must not pick up the SGE that they leave behind.
func TestShortChains(t *testing.T) {
	d := findTarget(t)
	client, server := connect(t, New(nil), d.anyPort(), d.host)
	written, sent := randomize(make([]byte, 8)), randomize(make([]byte, 16))
	target, in := make([]byte, len(written)), make([]byte, len(sent))
	wr := rdma(verbs.OpWrite, server.expose(target, verbs.RemoteWrite), written)
	wr.Next = &verbs.SendWR{SGL: [][]byte{sent}}
	server.receive(in)
	client.post(wr)
	if server.wait(); !bytes.Equal(target, written) || !bytes.Equal(in, sent) {
		t.Error("the bytes differ")
	}
	client.do(&verbs.SendWR{Op: verbs.OpWrite})
}

// Some drivers spoil inline data, inline only one buffer, or give an empty Write the
// length of the request before it.
func TestSmallRequestsArriveWhole(t *testing.T) {
	d := findTarget(t)
	client, server := connect(t, New(nil), d.anyPort(), d.host)
	for _, sgl := range [][][]byte{{[]byte("one and two")}, {[]byte("one "), []byte("and two")}} {
		in := make([]byte, 16)
		server.receive(in)
		client.post(&verbs.SendWR{SGL: sgl, Flags: verbs.Deferred})
		client.do(&verbs.SendWR{Op: verbs.OpWrite})
		if got := string(in[:server.wait().Len]); got != "one and two" {
			t.Errorf("got %q from %d buffers", got, len(sgl))
		}
	}
}

// Close does not wait for the peer's answer. siw would wait 10 s for it.
func TestCloseUnansweredDial(t *testing.T) {
	d, p := findTarget(t), New(nil)
	l, err := p.Listen(t.Context(), d.anyPort())
	must(t, err)
	defer l.Close()
	q, err := p.Resolve(t.Context(), l.Info().LocalAddr.String(), verbs.QPConfig{})
	must(t, err)
	defer q.Close()
	result := make(chan error, 1)
	go func() { result <- q.Connect(t.Context(), verbs.ConnParam{}) }()
	r, err := l.Accept(t.Context())
	must(t, err)
	defer r.Reject()

	start := time.Now()
	must(t, q.Close())
	if took := time.Since(start); took > 5*time.Second {
		t.Errorf("Close took %v", took)
	}
	wantError(t, <-result, net.ErrClosed)
}
