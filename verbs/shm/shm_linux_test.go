package shm

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"unsafe"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/verbs/verbstest"
)

// serverEnv makes the test binary a server in that directory, which accepts one
// connection and then does nothing.
const serverEnv = "SHM_TEST_SERVER"

func TestMain(m *testing.M) {
	dir := os.Getenv(serverEnv)
	if dir == "" {
		goleak.VerifyTestMain(m)
	}
	ctx := context.Background()
	l := must(New(&Config{Dir: dir}).Listen(ctx, ":20049"))
	fmt.Println("listening")
	qp := must(must(l.Accept(ctx)).Open(verbs.QPConfig{}))
	fmt.Println(qp.Connect(ctx, verbs.ConnParam{}))
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func TestConformance(t *testing.T) {
	for name, cfg := range map[string]*Config{"Default": nil, "Sleeping": {NoPolling: true, Dir: t.TempDir()}} {
		t.Run(name, func(t *testing.T) {
			verbstest.TestProvider(t, func(*testing.T) verbstest.Network {
				return verbstest.Network{Client: New(cfg), Server: New(cfg), Addr: "127.0.0.1:0"}
			}, nil)
		})
	}
}

// A spy is a network that keeps the last connection that it dialled.
type spy struct {
	network
	dialled *conn
}

func (s *spy) Dial(ctx context.Context, addr string) (net.Conn, error) {
	c, err := s.network.Dial(ctx, addr)
	s.dialled, _ = c.(*conn)
	return c, err
}

// connect returns the two ends of a connection, and the client's rings.
func connect(t *testing.T, serverCfg verbs.QPConfig) (client, server verbs.QP, rings *conn) {
	l := must(New(nil).Listen(t.Context(), "localhost:0"))
	defer l.Close()
	s := new(spy)
	client = must(iwarp.New(&iwarp.Config{Network: s}).Resolve(t.Context(), l.Info().LocalAddr.String(), verbs.QPConfig{}))
	t.Cleanup(func() { client.Close() })
	connected := make(chan error)
	go func() { connected <- client.Connect(t.Context(), verbs.ConnParam{}) }()
	server = must(must(l.Accept(t.Context())).Open(serverCfg))
	t.Cleanup(func() { server.Close() })
	if err := errors.Join(server.Connect(t.Context(), verbs.ConnParam{}), <-connected); err != nil {
		t.Fatal(err)
	}
	return client, server, s.dialled
}

func TestIdleEndsSleepAndCloseUnmaps(t *testing.T) {
	client, server, rings := connect(t, verbs.QPConfig{})
	for rings.reader.readerSleeps.Load() == 0 || rings.writer.readerSleeps.Load() == 0 {
		runtime.Gosched()
	}
	if c, s := client.Info(), server.Info(); c.LocalAddr != s.RemoteAddr || c.RemoteAddr != s.LocalAddr || s.Provider.Name() != "shm" {
		t.Errorf("the client is %+v, and the server %+v", c, s)
	}
	client.Close()
	server.Close()
	for strings.Contains(string(must(os.ReadFile("/proc/self/maps"))), "xprtrdma-shm") {
		runtime.Gosched()
	}
}

func TestKilledPeerIsNoticed(t *testing.T) {
	dir := t.TempDir()
	for range 2 { // The second server finds the first one's socket.
		cmd := exec.Command(os.Args[0])
		cmd.Env = append(os.Environ(), serverEnv+"="+dir)
		defer must(cmd.StdinPipe()).Close()
		lines := bufio.NewScanner(must(cmd.StdoutPipe()))
		if err := cmd.Start(); err != nil || !lines.Scan() {
			t.Fatalf("no server: %v", err)
		}
		qp := must(New(&Config{Dir: dir}).Resolve(t.Context(), "localhost:20049", verbs.QPConfig{}))
		defer qp.Close()
		if err := qp.Connect(t.Context(), verbs.ConnParam{}); err != nil {
			t.Error(err)
		}
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		if <-qp.Done(); !errors.Is(qp.Err(), verbs.ErrDisconnected) {
			t.Errorf("the peer's death gave %v", qp.Err())
		}
	}
}

// rawPair returns the two ends of a stream.
func rawPair(t *testing.T) (dialled, accepted *conn) {
	l := must(network{}.Listen(t.Context(), ":0"))
	defer l.Close()
	done := make(chan net.Conn)
	go func() { done <- must(l.Accept()) }()
	dialled = must(network{}.Dial(t.Context(), l.Addr().String())).(*conn)
	accepted = (<-done).(*conn)
	t.Cleanup(func() {
		dialled.Close()
		accepted.Close()
	})
	return dialled, accepted
}

func TestWriterSleepsOnAFullRing(t *testing.T) {
	a, b := rawPair(t)
	var background sync.WaitGroup
	defer background.Wait()
	background.Go(func() { _, _ = io.Copy(io.Discard, a) }) // It listens to the bell.
	background.Go(func() {
		if _, err := a.Write(make([]byte, 3*ringSize)); err != nil {
			t.Error(err)
		}
		a.Close()
	})
	for b.reader.writerSleeps.Load() == 0 {
		runtime.Gosched()
	}
	if n, err := io.Copy(io.Discard, b); n != 3*ringSize {
		t.Errorf("read %d bytes, and then %v", n, err)
	}
}

func TestImpossibleCountsAreRefused(t *testing.T) {
	a, b := rawPair(t)
	a.writer.written.Store(ringSize + 1)
	if _, err := b.Read(make([]byte, 1)); err != errBadCount {
		t.Errorf("reading gave %v", err)
	}
	a.reader.read.Store(2 * ringSize)
	if _, err := b.Write(make([]byte, 2*ringSize)); err != errBadCount {
		t.Errorf("writing gave %v", err)
	}
}

// The client's ring is overwritten while the server parses it. The connection may end,
// but a message must not change in its handler, nor a byte outside the region.
func TestPeerThatChangesTheRingMeanwhile(t *testing.T) {
	const size, guard = 512, 64
	for seed := range uint64(40) {
		client, server, rings := connect(t, verbs.QPConfig{LentSize: size, RecvDepth: 1 << 16, Lent: func(_ *verbs.WC, msg []byte) {
			before := string(msg)
			if runtime.Gosched(); string(msg) != before {
				t.Error("a message changed in its handler")
			}
		}})
		memory, mr := make([]byte, size+2*guard), must(server.AllocMR())
		region := must(mr.Map(memory[guard:][:size], verbs.RemoteWrite))
		if _, err := server.PostSend(&verbs.SendWR{Op: verbs.OpRegMR, MR: mr}); err != nil {
			t.Fatal(err)
		}
		// This mapping is the test's own, so it outlasts the connection.
		ring := must(unix.MremapPtr(unsafe.Pointer(&rings.writer.data[0]), 0, nil, ringSize, unix.MREMAP_MAYMOVE))
		var stop atomic.Bool
		var vandal sync.WaitGroup
		vandal.Go(func() {
			random, start := rand.New(rand.NewPCG(seed, 0)), unsafe.Slice((*byte)(ring), 64<<10)
			for !stop.Load() {
				start[random.IntN(len(start))] ^= 1 << random.IntN(8)
			}
		})
		data := [][]byte{bytes.Repeat([]byte{0xff}, size)}
		for range 60 {
			write := &verbs.SendWR{Op: verbs.OpWrite, RemoteKey: region.Key, RemoteAddr: region.Addr, SGL: data}
			_, _ = client.PostSend(&verbs.SendWR{Flags: verbs.Signaled, SGL: data, Next: write}) // It may have failed.
		}
		client.Close()
		<-server.Done()
		server.Close()
		stop.Store(true)
		vandal.Wait()
		_ = unix.MunmapPtr(ring, ringSize)
		if outside := slices.Concat(memory[:guard], memory[guard+size:]); slices.Max(outside) != 0 {
			t.Fatalf("with seed %d, bytes outside the region changed", seed)
		}
	}
}

func TestMemoryThatCouldShrinkIsRefused(t *testing.T) {
	n := network{Config{Dir: t.TempDir()}}
	l := must(n.bind(1))
	defer l.Close()
	fd := must(unix.MemfdCreate("unsealed", 0))
	defer unix.Close(fd)
	_ = unix.Ftruncate(fd, fileSize)
	for hello, want := range map[string]string{
		fmt.Sprintf(helloFormat, "::", 50000): errBadFile.Error(),
		"xprtrdma shm 2\x1b":                  `not this version of the shm provider: it sent "xprtrdma shm 2\x1b"`,
	} {
		go func() {
			bell := must(l.AcceptUnix())
			defer bell.Close()
			_, _, _ = bell.WriteMsgUnix([]byte(hello), unix.UnixRights(fd), nil)
		}()
		if _, err := n.Dial(t.Context(), ":1"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestAddresses(t *testing.T) {
	p := New(&Config{Dir: t.TempDir()})
	defer must(p.Listen(t.Context(), "127.0.0.2:20049")).Close()
	for addr, want := range map[string]string{
		"127.0.0.2:20049": "<nil>",
		":20049":          "<nil>",
		"127.0.0.3:20049": "shm: dial 127.0.0.3:20049: connection refused: the listener on that port has the address 127.0.0.2",
		"127.0.0.2:1":     "nothing listens on that port by shm",
		"192.0.2.9:20049": "192.0.2.9 is not this host",
		"127.0.0.2:nfs":   "the port must be a number",
	} {
		qp, err := p.Resolve(t.Context(), addr, verbs.QPConfig{})
		if err == nil {
			qp.Close()
		}
		if !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s gave %v, want %q", addr, err, want)
		}
	}
	if _, err := p.Listen(t.Context(), ":20049"); !errors.Is(err, unix.EADDRINUSE) {
		t.Errorf("a second listener on the port gave %v", err)
	}
}
