package main

import (
	"context"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/telemetry"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// A lagging writer holds each write back.
type lagging struct {
	io.Writer
	delay time.Duration
}

func (w lagging) Write(p []byte) (int, error) {
	time.Sleep(w.delay)
	return w.Writer.Write(p)
}

// slowLink returns an address whose one connection leads to addr, with a delay each way.
func slowLink(t *testing.T, addr string, delay time.Duration) string {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	var wg sync.WaitGroup
	t.Cleanup(func() { l.Close(); wg.Wait() })
	wg.Go(func() {
		near, err := l.Accept()
		if err != nil {
			return
		}
		defer near.Close()
		far, err := net.Dial("tcp", addr)
		if err != nil {
			t.Error(err)
			return
		}
		wg.Go(func() {
			_, _ = io.Copy(lagging{far, delay}, near)
			far.Close()
		})
		_, _ = io.Copy(lagging{near, delay}, far)
	})
	return l.Addr().String()
}

func TestTraceBlamesThePlantedDelay(t *testing.T) {
	const delay = 100 * time.Millisecond
	for want, tc := range map[string]struct {
		handler, link time.Duration
		credits       int
		calls, depth  string
	}{
		"server":      {handler: 2 * delay, calls: "3", depth: "1"},
		"wire":        {link: delay / 2, calls: "3", depth: "1"},
		"credit wait": {handler: delay / 10, credits: 1, calls: "32", depth: "32"},
	} {
		t.Run(want, func(t *testing.T) {
			clientFile, serverFile := filepath.Join(t.TempDir(), "client.json"), filepath.Join(t.TempDir(), "server.json")
			tracing, err := telemetry.Start(t.Context(), telemetry.Config{TraceFile: serverFile, Warn: func(err error) { t.Error(err) }})
			if err != nil {
				t.Fatal(err)
			}
			server := &xprt.Server{Credits: tc.credits, Telemetry: xprt.Telemetry{TracerProvider: tracing.TracerProvider}}
			addr := serveAltered(t, server, func(context.Context, *xprt.Response) { time.Sleep(tc.handler) })
			if tc.link > 0 {
				addr = slowLink(t, addr, tc.link)
			}
			benchJSON(t, addr, "--op", "echo", "--size", "8k", "-c", tc.calls, "--depth", tc.depth, "--trace", clientFile)
			server.Close()
			if err := tracing.Close(); err != nil {
				t.Fatal(err)
			}

			res := rpcping(t, "trace", clientFile, serverFile)
			if res.status != cli.ExitOK || !strings.Contains(res.stdout, tc.calls+" calls seen at both ends\n") ||
				!strings.Contains(res.stdout, "Most time went to: "+want+".") {
				t.Errorf("status %d:\n%s%s", res.status, res.stdout, res.stderr)
			}
			if want != "credit wait" {
				want = "wire and server"
			}
			if res = rpcping(t, "trace", clientFile); !strings.Contains(res.stdout, "Most time went to: "+want+".") {
				t.Errorf("from the client's file alone:\n%s%s", res.stdout, res.stderr)
			}
		})
	}
}

const linuxTrace = "internal/traceview/testdata/linux-6.12.txt"

func TestTraceDrawsOneXID(t *testing.T) {
	res := rpcping(t, "trace", linuxTrace, "--xid", "0xBC50D1BB")
	_, got, _ := strings.Cut(res.stdout, "\n\n")
	const want = `xid 0xbc50d1bb, read
                 cq    cid     start      time
client                       0.00 µs   18.0 ms ░░░░░░░░░░░░░░░░░░░░░░░░
  map                        0.00 µs    288 µs ░
  wc_receive      2    200    288 µs   17.7 ms ████████████████████████
server                        807 µs   23.6 ms  ░░░░░░░░░░░░░░░░░░░░░░░░░░░░░░░
  wc_receive      4    163    807 µs   0.00 µs  █
  wc_read         3    164   1.86 ms   6.57 ms   █████████
  wc_send         3    271   17.4 ms   7.01 ms                        █████████
`
	if res.status != cli.ExitOK || got != want {
		t.Errorf("status %d:\n%s%s", res.status, res.stdout, res.stderr)
	}
}

func TestTraceKeepsTextAsText(t *testing.T) {
	path := filepath.Join(t.TempDir(), "trace.json")
	const times = `"StartTime":"2020-01-01T00:00:00Z","EndTime":"2020-01-01T00:00:00Z"`
	text := `{"Name":"a\u001b[2J","SpanContext":{"SpanID":"0000000000000001"},` + times +
		`,"Attributes":[{"onc_rpc.xid":1},{"error.type":"\u001b"},{"rpcrdma.chunks":"\r"}]}` + "\n" +
		strings.Repeat(`{"Name":"wc_\u001b","SpanContext":{"SpanID":"0000000000000002"},"Parent":{"SpanID":"0000000000000001"},`+times+
			`,"Attributes":[{"rdma.wc.status":"\u001b"}]}`+"\n", 100)
	if err := os.WriteFile(path, []byte(text), 0o666); err != nil {
		t.Fatal(err)
	}
	res := rpcping(t, "trace", path)
	if res.status != cli.ExitOK || strings.ContainsAny(res.stdout, "\x1b\r") || !strings.Contains(res.stdout, "(76 more)") {
		t.Errorf("%+v", res)
	}
}

func TestTraceErrors(t *testing.T) {
	dir := t.TempDir()
	for _, tc := range []struct {
		args   []string
		status int
		want   string
	}{
		{nil, cli.ExitUsage, "missing FILE"},
		{[]string{linuxTrace, "--xid", "bc50"}, cli.ExitUsage, "such as 0x"},
		{[]string{linuxTrace, "--xid", "7"}, cli.ExitFailed, "no call has the XID 0x00000007"},
		{[]string{filepath.Join(dir, "none")}, cli.ExitFailed, "none: "},
		{[]string{dir}, cli.ExitFailed, dir},
		{[]string{"main.go"}, cli.ExitFailed, "main.go: it has neither spans"},
	} {
		if res := rpcping(t, append([]string{"trace"}, tc.args...)...); res.status != tc.status || !strings.Contains(res.stderr, tc.want) {
			t.Errorf("%v: %+v", tc.args, res)
		}
	}
}
