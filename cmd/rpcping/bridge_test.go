package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/http"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/loopback"
	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// A daemon is 'rpcping bridge' or 'rpcping nfs serve' in this process.
type daemon struct {
	urls   []string       // that it listens on
	stop   func() outcome // its Ctrl-C
	stdout *bufio.Reader  // after the lines of the listeners
	stderr *transcript
}

// A transcript is output that a test can wait on.
type transcript struct {
	mu   sync.Mutex
	grew sync.Cond
	text string
}

func (w *transcript) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.text += string(p)
	w.grew.Broadcast()
	return len(p), nil
}

// waitFor returns all the output, once it has part.
func (w *transcript) waitFor(part string) string {
	w.mu.Lock()
	defer w.mu.Unlock()
	for !strings.Contains(w.text, part) {
		w.grew.Wait()
	}
	return w.text
}

func launchBridge(t *testing.T, listeners int, flags ...string) *daemon {
	t.Helper()
	return launch(t, listeners, append([]string{"bridge"}, flags...)...)
}

func launch(t *testing.T, listeners int, args ...string) *daemon {
	t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	b := &daemon{stderr: new(transcript)}
	b.stderr.grew.L = &b.stderr.mu
	r, w := io.Pipe()
	ended := make(chan outcome, 1)
	go func() {
		status := run(ctx, args, w, b.stderr)
		w.Close()
		ended <- outcome{status: status, stderr: b.stderr.waitFor("")}
	}()
	stdout := bufio.NewReader(r)
	b.stdout = stdout
	b.stop = sync.OnceValue(func() outcome {
		cancel()
		_, _ = io.Copy(io.Discard, stdout)
		return <-ended
	})
	t.Cleanup(func() { b.stop() })
	for range listeners {
		line, _ := stdout.ReadString('\n')
		m := regexp.MustCompile(`^(?:bridging|serving \S+ on) (\S+) (?:to \S+ )?over (iwarp|roce|shm|tcp)\n`).FindStringSubmatch(line)
		if m == nil {
			t.Fatalf("it printed %q, then %+v", line, b.stop())
		}
		b.urls = append(b.urls, m[1])
	}
	return b
}

// startBridge runs a bridge with one listener over iwarp, and returns its URL.
func startBridge(t *testing.T, listen, to string, flags ...string) (url string, stop func() outcome) {
	t.Helper()
	b := launchBridge(t, 1, append([]string{"--provider", "iwarp", "--listen", listen, "--to", to}, flags...)...)
	return b.urls[0], b.stop
}

// nullOverTCP returns the accept_stat of a NULL call.
func nullOverTCP(url string, program uint32) (uint32, error) {
	conn, err := net.Dial("tcp", strings.TrimPrefix(url, "tcp://"))
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	call := rpcmsg.Call{XID: 1, Method: rpcmsg.Method{Program: program, Version: 3}}
	if err := record.Write(conn, call.Append(nil)); err != nil {
		return 0, err
	}
	rec, err := record.NewReader(conn, 4<<20).Next()
	if err != nil {
		return 0, err
	}
	var reply rpcmsg.Reply
	_, err = reply.Parse(rec.B)
	return reply.Stat, err
}

func TestBridgeBothWays(t *testing.T) {
	slow(t)
	server, _ := startServe(t, "--provider", "iwarp")
	tcp, stopBack := startBridge(t, "tcp://:0", "rdma://"+server)
	if !strings.HasPrefix(tcp, "tcp://127.0.0.1:") {
		t.Errorf("with no host it listens on %s", tcp)
	}
	rdma, stopFront := startBridge(t, "rdma://127.0.0.1:0", tcp, "--allow", "192.0.2.7,127.0.0.0/8")
	for _, op := range []string{"null", "read", "write", "echo", "long"} {
		for _, size := range []string{"0", "101", "70001"} {
			if r := benchJSON(t, rdma, "--op", op, "--size", size, "--depth", "8", "-c", "24", "--verify"); r.Calls != 24 {
				t.Errorf("%s of %s: %+v", op, size, r)
			}
		}
	}
	benchJSON(t, rdma, "--op", "echo", "--size", units.ExactSize(testprog.MaxSize), "-c", "1", "--verify")
	for _, res := range []outcome{stopFront(), stopBack()} {
		if res.status != cli.ExitOK || res.stderr != "" {
			t.Errorf("%+v", res)
		}
	}
}

func TestBridgeAllowList(t *testing.T) {
	rdma, stop := startBridge(t, "rdma://127.0.0.1:0", "tcp://127.0.0.1:1", "--allow", "192.0.2.0/24")
	if res := rpcping(t, rdma, "--provider", "iwarp", "-c", "1"); res.status != cli.ExitFailed || !strings.Contains(res.stderr, "rejected") {
		t.Errorf("a client that is not listed: %+v", res)
	}
	if res := stop(); !strings.Contains(res.stderr, "127.0.0.1 is not in --allow") {
		t.Errorf("%+v", res)
	}

	tcp, stop := startBridge(t, "tcp://:0", rdma, "--allow", "192.0.2.0/24")
	if _, err := nullOverTCP(tcp, 100003); err == nil {
		t.Error("a client that is not listed got a reply")
	}
	if res := stop(); !strings.Contains(res.stderr, "127.0.0.1 is not in --allow") {
		t.Errorf("%+v", res)
	}
}

func TestBridgeWithSeveralListeners(t *testing.T) {
	server, _ := startServe(t, "--provider", "iwarp")
	back, _ := startBridge(t, "tcp://:0", "rdma://"+server)
	host := loopback.Addr().String()
	for _, to := range []string{back, "rdma://" + server} {
		b := launchBridge(t, 3, "--provider", "iwarp", "--to", to,
			"--listen", "rdma://"+host+":0?provider=roce", "--listen", "tcp://:0", "--listen", "rdma://"+host+":0")
		for provider, url := range map[string]string{"roce": b.urls[0], "iwarp": b.urls[2]} {
			benchJSON(t, url, "--provider", provider, "--op", "echo", "--size", "70001", "--depth", "4", "-c", "8", "--verify")
		}
		if stat, err := nullOverTCP(b.urls[1], 100003); err != nil || stat != rpcmsg.Success {
			t.Errorf("to %s, on TCP: status %d, %v", to, stat, err)
		}
		if res := b.stop(); res.status != cli.ExitOK || res.stderr != "" {
			t.Errorf("%+v", res)
		}
	}
}

func TestBridgeHealth(t *testing.T) {
	slow(t)
	server, stopServer := startServe(t, "--provider", "iwarp")
	b := launchBridge(t, 1, "--provider", "iwarp", "--listen", "tcp://:0", "--to", "rdma://"+server, "--metrics", ":0", "--stall", "1m")
	line, _ := b.stdout.ReadString('\n')
	url := regexp.MustCompile(`http://[^/\s]+`).FindString(line) + "/healthz"
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	wantHealth := func(status int, part string) {
		t.Helper()
		resp, err := client.Get(url)
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		if body, _ := io.ReadAll(resp.Body); resp.StatusCode != status || !strings.Contains(string(body), part) {
			t.Errorf("got %s, %q; want %d and %q", resp.Status, body, status, part)
		}
	}
	wantHealth(http.StatusOK, "")
	stopServer()
	b.stderr.waitFor("the server does not answer")
	wantHealth(http.StatusServiceUnavailable, server)
}

// A program that the bridge does not know gets --max-reply for its reply.
func TestBridgeNamesALimit(t *testing.T) {
	l, err := xprt.Listen(t.Context(), iwarp.New(nil), "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := &xprt.Server{Handler: xprt.HandlerFunc(func(_ context.Context, req *xprt.Request, resp *xprt.Response) {
		resp.Msg = append(rpcmsg.AppendAccepted(nil, binary.BigEndian.Uint32(req.Msg), rpcmsg.Success), make([]byte, 2<<20)...)
	})}
	defer server.Close()
	go func() { _ = server.Serve(l) }()
	to := "rdma://" + l.Info().LocalAddr.String()

	url, stop := startBridge(t, "tcp://:0", to)
	if stat, err := nullOverTCP(url, 400000); err != nil || stat != rpcmsg.SystemErr {
		t.Errorf("status %d, %v", stat, err)
	}
	if res := stop(); !strings.Contains(res.stderr, "MaxReply") {
		t.Errorf("%+v", res)
	}
	url, _ = startBridge(t, "tcp://:0", to, "--max-reply", "3M")
	if stat, err := nullOverTCP(url, 400000); err != nil || stat != rpcmsg.Success {
		t.Errorf("with the flag: status %d, %v", stat, err)
	}
}

func TestBridgeRoutesAndReportsADeadServer(t *testing.T) {
	server, _ := startServe(t, "--provider", "iwarp")
	mountd, _ := startBridge(t, "tcp://:0", "rdma://"+server)
	dead, stopDead := startServe(t, "--provider", "iwarp")
	stopDead()
	tcp, stop := startBridge(t, "tcp://:0", "rdma://"+dead, "--route", "mount="+mountd)
	for program, want := range map[uint32]uint32{100005: rpcmsg.Success, 100003: rpcmsg.SystemErr} {
		if stat, err := nullOverTCP(tcp, program); err != nil || stat != want {
			t.Errorf("program %d: status %d, %v; want %d", program, stat, err, want)
		}
	}
	if res := stop(); !strings.Contains(res.stderr, dead) || !strings.Contains(res.stderr, "refused") {
		t.Errorf("%+v", res)
	}
}

func TestBridgeUsage(t *testing.T) {
	const both = "--listen tcp://:0 --to rdma://127.0.0.1:1 "
	for args, want := range map[string]string{
		"":                                      "missing --listen",
		"--listen tcp://":                       "missing --to",
		"--listen :2049 --to rdma://127.0.0.1":  "must start with rdma:// or tcp://",
		"--listen tcp:// --to tcp://127.0.0.1":  "must be rdma://",
		"--listen tcp:// --to rdma://":          "names no host",
		"--listen tcp://:99999 --to rdma://::1": "not a number up to 65535",
		both + "--listen rdma://":               "add --allow",
		both + "--listen rdma://192.0.2.1":      "--allow 0.0.0.0/0,::/0",
		both + "--listen tcp://[::]":            "is not on loopback",
		both + "--listen tcp://0.0.0.0:0":       "is not on loopback",
		both + "extra":                          "unexpected argument",
		both + "--allow nfs1":                   "not an IP address",
		both + "--allow=":                       "names no client",
		both + "--allow 10.0.0.0/33":            "not an IP address",
		both + "--route mount":                  "PROGRAM=HOST:PORT",
		both + "--route mount=127.0.0.1":        "a host and a port",
		both + "--listen rdma://?provider=x":    "the only option is",
		both + "--listen rdma://?crc=1":         "the only option is",
		both + "--listen tcp://?provider=roce":  "the only option is",
		both + "--allow-file=":                  "names no file",
		both + "--max-message 1M":               "at least 1088 KiB",
		both + "--max-reply 32M":                "at least 32 MiB",
		both + "--memory 1M":                    "4 times --max-message",
	} {
		if res := rpcping(t, append([]string{"bridge"}, strings.Fields(args)...)...); res.status != cli.ExitUsage || !strings.Contains(res.stderr, want) {
			t.Errorf("bridge %s: %+v; want %q", args, res, want)
		}
	}
}
