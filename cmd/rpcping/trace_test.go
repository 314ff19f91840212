package main

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/telemetry"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/internal/testkit/simnet"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// traceEchoes makes 32 calls on a simulated network and a fake clock, so that they take
// only the time that is planted, and writes the two ends' files.
func traceEchoes(t *testing.T, files [2]string, link, handler time.Duration, credits, depth int) {
	var ends [2]xprt.Telemetry
	for i, name := range files {
		f, err := os.Create(name)
		nfstest.Must(t, err)
		defer f.Close()
		ends[i] = xprt.Telemetry{TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSyncer(telemetry.NewExporter(f))), Lossless: true}
	}
	network := simnet.New(simnet.Config{Faults: simnet.Faults{Delay: link}})
	near, far := network.Provider("192.0.2.1", nil), network.Provider("192.0.2.2", nil)
	server := &xprt.Server{Credits: credits, Telemetry: ends[1], Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		time.Sleep(handler)
		new(testprog.Handler).ServeRPC(ctx, req, resp)
	})}
	defer server.Close()
	l, err := xprt.Listen(t.Context(), far, "192.0.2.2")
	nfstest.Must(t, err)
	go func() { _ = server.Serve(l) }()
	client, err := xprt.Dial(t.Context(), near, "192.0.2.2", &xprt.Config{Telemetry: ends[0]})
	nfstest.Must(t, err)
	defer client.Close()
	_, err = load.Run(t.Context(), client, load.Config{Procedure: testprog.Echo, Size: 8 << 10, Count: 32, Depth: depth})
	nfstest.Must(t, err)
}

func TestTraceBlamesThePlantedDelay(t *testing.T) {
	const short, long = 10 * time.Microsecond, 5 * time.Millisecond
	for want, tc := range map[string]struct {
		link, handler  time.Duration
		credits, depth int
	}{
		"server":      {link: short, handler: long, depth: 1},
		"wire":        {link: long, handler: short, depth: 1},
		"credit wait": {link: short, handler: long, credits: 1, depth: 32},
	} {
		t.Run(want, func(t *testing.T) {
			files := [2]string{filepath.Join(t.TempDir(), "client.json"), filepath.Join(t.TempDir(), "server.json")}
			bubble.Test(t, func(t *testing.T) { traceEchoes(t, files, tc.link, tc.handler, tc.credits, tc.depth) })
			rpcping(t, "trace", files[0], files[1]).want(t, cli.ExitOK, "32 calls seen at both ends\n", "Most time went to: "+want+".")
			if want != "credit wait" {
				want = "wire and server"
			}
			rpcping(t, "trace", files[0]).want(t, cli.ExitOK, "Most time went to: "+want+".")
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
