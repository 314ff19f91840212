package stream_test

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// The last call does not fit the budget, so the hang-up lies behind unread bytes.
func TestHangUpIsSeenOnASocketThatIsNotRead(t *testing.T) {
	entered, cancelled := make(chan struct{}, 8), make(chan struct{}, 8)
	s := &stream.Server{MaxMessage: 32 << 10, MemoryBudget: 256 << 10, Handler: xprt.HandlerFunc(func(ctx context.Context, _ *xprt.Request, _ *xprt.Response) {
		entered <- struct{}{}
		<-ctx.Done()
		cancelled <- struct{}{}
	})}
	w := dialTCP(t, serveTCP(t, s))
	w.put(t, write(1, 20000))
	<-entered
	w.put(t, write(2, 20000))
	w.Close()
	<-cancelled
	if err := s.Shutdown(t.Context()); err != nil || len(entered) > 0 || s.Stats().Memory != 0 {
		t.Errorf("Shutdown: %v, with %d more calls run: %+v", err, len(entered), s.Stats())
	}
}

// A call to a closed socket draws a reset, which discards what that has yet to send.
func TestShutdownDeliversTheLastReply(t *testing.T) {
	written := make(chan struct{})
	s := &stream.Server{
		Accept: func(c net.Conn) error { return c.(*net.TCPConn).SetWriteBuffer(200 << 10) },
		Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
			native(ctx, req, resp)
			resp.Done = func() { close(written) }
		}),
	}
	// The reply fits the server's socket, and not the client's.
	small := net.Dialer{Control: func(_, _ string, c syscall.RawConn) error {
		return c.Control(func(fd uintptr) { _ = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_RCVBUF, 8<<10) })
	}}
	w := newWire(must(small.Dial("tcp", serveTCP(t, s))))
	defer w.Close()
	call := read(1, 100<<10)
	w.put(t, call)
	<-written
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if s.Shutdown(ctx) == nil {
		t.Error("Shutdown returned before the client had its reply")
	}
	w.put(t, null(2))
	w.expect(t, answer(call))
	if err := s.Shutdown(t.Context()); err != nil {
		t.Error(err)
	}
	w.expectEnd(t)
}

// exhausted is a listener whose first Accept finds no descriptor free.
type exhausted struct {
	net.Listener
	failed bool
}

func (l *exhausted) Accept() (net.Conn, error) {
	if l.failed {
		return l.Listener.Accept()
	}
	l.failed = true
	return nil, &net.OpError{Op: "accept", Net: "tcp", Err: os.NewSyscallError("accept4", syscall.EMFILE)}
}

type lines chan string

func (c lines) Write(p []byte) (int, error) {
	c <- string(p)
	return len(p), nil
}

func TestWarningNamesTheDescriptorLimit(t *testing.T) {
	log, l := make(lines, 8), listenTCP(t)
	s := &stream.Server{Handler: xprt.HandlerFunc(native), Telemetry: xprt.Telemetry{Logger: slog.New(slog.NewTextHandler(log, nil))}}
	background(t, s, func() error { return s.Serve(&exhausted{Listener: l}) })
	dialTCP(t, l.Addr().String()).exchange(t, null(1), success(1))
	var limit syscall.Rlimit
	err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit)
	if line := <-log; err != nil || !strings.Contains(line, fmt.Sprintf("limit of %d open files", limit.Cur)) || !strings.Contains(line, "ulimit -n") {
		t.Errorf("logged %q (%v)", line, err)
	}
}
