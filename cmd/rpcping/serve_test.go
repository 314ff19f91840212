package main

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/internal/loopback"
)

// startServe runs 'rpcping serve' on a loopback address. stop is its Ctrl-C.
func startServe(t testing.TB, flags ...string) (addr string, stop func() outcome) {
	t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	r, w := io.Pipe()
	var result outcome
	go func() {
		var stderr transcript // The log of Kerberos writes to it from a goroutine of its own.
		result.status = run(ctx, append([]string{"serve", "--listen", netip.AddrPortFrom(loopback.Addr(), 0).String()}, flags...), w, &stderr)
		result.stderr = stderr.waitFor("")
		w.Close()
	}()
	stdout := bufio.NewReader(r)
	line, _ := stdout.ReadString('\n')
	rest := make(chan []byte, 1)
	go func() {
		text, _ := io.ReadAll(stdout)
		rest <- text
	}()
	stop = sync.OnceValue(func() outcome {
		cancel()
		result.stdout = string(<-rest)
		return result
	})
	t.Cleanup(func() { stop() })
	m := regexp.MustCompile(`^listening on (\S+) over \w+`).FindStringSubmatch(line)
	if m == nil {
		t.Fatalf("serve printed %q, then %+v", line, stop())
	}
	return m[1], stop
}

// completionSpans counts the wc_ spans in a trace file.
func completionSpans(t *testing.T, path string) uint64 {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return uint64(bytes.Count(text, []byte(`{"Name":"wc_`)))
}

func TestServeLeavesAWholeTrace(t *testing.T) {
	path := filepath.Join(t.TempDir(), "server.json")
	addr, stop := startServe(t, "--provider", "iwarp", "--trace", path, "--pool")
	benchJSON(t, addr, "--op", "echo", "--size", "20k", "-c", "40", "--depth", "4")
	if res := rpcping(t, addr, "--provider", "iwarp", "-c", "1", "--prog", "12345"); res.status != cli.ExitOK {
		t.Errorf("NULL of another program: %+v", res)
	}
	res := stop()
	m := regexp.MustCompile(`^served 41 calls, 0 failed, .* (\d+) completions\n$`).FindStringSubmatch(res.stdout)
	if res.status != cli.ExitOK || res.stderr != "" || m == nil {
		t.Fatalf("%+v", res)
	}
	if spans := completionSpans(t, path); strconv.FormatUint(spans, 10) != m[1] {
		t.Errorf("%d spans for %s completions", spans, m[1])
	}
}

func TestServeLimits(t *testing.T) {
	addr, _ := startServe(t, "--provider", "iwarp", "--max-message", "64k")
	for op, want := range map[string]string{"write": "ERR_CHUNK", "read": "GARBAGE_ARGS"} {
		res := rpcping(t, "bench", addr, "--provider", "iwarp", "--op", op, "--size", "65k", "-c", "2")
		if res.status != cli.ExitFailed || !strings.Contains(res.stderr, "2 of 2 calls failed") || !strings.Contains(res.stderr, want) {
			t.Errorf("%s: %+v", op, res)
		}
	}
	if res := rpcping(t, "serve", "--listen", addr, "--memory", "1M"); res.status != cli.ExitUsage || !strings.Contains(res.stderr, "4 times --max-message") {
		t.Errorf("too little memory: %+v", res)
	}
	if res := rpcping(t, "serve", "--provider", "iwarp", "--listen", addr); res.status != cli.ExitFailed || !strings.Contains(res.stderr, addr) {
		t.Errorf("a port in use: %+v", res)
	}
}
