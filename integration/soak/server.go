//go:build linux

package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/loopback"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// The lines that a server process takes. It answers each with a report.
const (
	askUsage   = "usage"
	askCollect = "collect" // the garbage, first
	askCut     = "cut"     // one connection
	askCap     = "cap"     // its memory at memoryCap
)

const memoryCap = 1 << 30

type report struct {
	usage
	Addr  string
	Stats xprt.Stats
}

// A checker is the test program, except that it looks at what SINK is given.
type checker struct{ testprog.Handler }

// Inline sends half of the procedures to the workers.
func (*checker) Inline(_, _, procedure uint32) bool { return procedure%2 == 0 }

func (h *checker) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	if rpcmsg.MethodOf(req.Msg).Procedure == testprog.Sink {
		if data, _, err := req.Payload(rpcmsg.MinCallLen); err != nil || !bytes.Equal(data, testprog.Pattern(len(data))) {
			fmt.Fprintln(os.Stderr, "FAIL: the server got the wrong bytes")
			os.Exit(1)
		}
	}
	h.Handler.ServeRPC(ctx, req, resp)
}

// serve is the server process, with default settings. It ends with its input.
func serve(p verbs.Provider) error {
	l, err := xprt.Listen(context.Background(), p, cmp.Or(*listenAddr, loopback.Addr().String()+":0"))
	if err != nil {
		return err
	}
	s := &xprt.Server{Handler: new(checker), MaxConns: *maxConns}
	defer s.Close()
	go func() { _ = s.Serve(l) }() // the clients notice if it fails
	for in := bufio.NewScanner(os.Stdin); in.Scan() && err == nil; {
		switch in.Text() {
		case askCut:
			if conns := s.Conns(); len(conns) > 0 {
				conns[rand.N(len(conns))].Close()
			}
		case askCap:
			// Unlike RLIMIT_AS, this does not count the addresses that Go only reserves.
			if err := syscall.Setrlimit(syscall.RLIMIT_DATA, &syscall.Rlimit{Cur: memoryCap, Max: memoryCap}); err != nil {
				return err
			}
		}
		err = json.NewEncoder(os.Stdout).Encode(report{measure(in.Text() == askCollect), l.Info().LocalAddr.String(), s.Stats()})
	}
	return err
}

// A server is the handle of a server process. Losing the process is fatal.
type server struct {
	provider verbs.Provider
	addr     string
	cmd      *exec.Cmd

	mu  sync.Mutex
	in  io.WriteCloser
	out *json.Decoder
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal("FAIL: ", err)
	}
	return v
}

func startServer(p verbs.Provider, flags ...string) *server {
	cmd := child("server", p.Name(), flags...)
	s := &server{provider: p, cmd: cmd, in: must(cmd.StdinPipe()), out: json.NewDecoder(must(cmd.StdoutPipe()))}
	must(cmd, cmd.Start())
	s.addr = s.ask(askUsage).Addr
	return s
}

func (s *server) ask(line string) (r report) {
	s.mu.Lock()
	defer s.mu.Unlock()
	must(fmt.Fprintln(s.in, line))
	if err := s.out.Decode(&r); err != nil {
		log.Fatal("FAIL: the server has died: ", err)
	}
	return r
}

func (s *server) stop() {
	s.in.Close()
	must(s, s.cmd.Wait())
}

func (s *server) dial(cfg *xprt.Config) *xprt.Client {
	return must(xprt.Dial(context.Background(), s.provider, s.addr, cfg))
}

// patience is how long a call may take before it counts as hung.
const patience = 5 * time.Minute

// verified is [testprog.Call.Make], with a deadline if the call has none.
func verified(ctx context.Context, c *xprt.Client, call *testprog.Call) error {
	if call.Deadline.IsZero() {
		call.Deadline = time.Now().Add(patience)
	}
	return call.Make(ctx, c)
}
