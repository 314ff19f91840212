package main

import (
	"bufio"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
)

// rpingPair runs a server and a client over iWARP, both with the shared flags.
func rpingPair(t *testing.T, shared []string, clientFlags ...string) (client, server outcome) {
	t.Helper()
	shared = append([]string{"rping", "--provider", "iwarp"}, shared...)
	r, w := io.Pipe()
	status := make(chan int, 1)
	var stderr strings.Builder
	go func() {
		defer w.Close()
		status <- run(t.Context(), append([]string{shared[0], "--listen", "127.0.0.1:0"}, shared[1:]...), w, &stderr)
	}()
	lines := bufio.NewReader(r)
	first, err := lines.ReadString('\n')
	if err != nil {
		t.Fatalf("the server ended with status %d: %s", <-status, &stderr)
	}
	rest := make(chan []byte, 1)
	go func() {
		b, _ := io.ReadAll(lines)
		rest <- b
	}()
	client = rpcping(t, append(append(shared, strings.Fields(first)[2]), clientFlags...)...)
	server = outcome{status: <-status, stdout: string(<-rest)}
	server.stderr = stderr.String()
	return client, server
}

func TestRpingPrintsEachRound(t *testing.T) {
	client, server := rpingPair(t, []string{"-c", "3", "--read-inv"})
	for _, res := range []outcome{client, server} {
		if res.status != 0 || strings.Count(res.stdout, "ping data: rdma-ping-") != 3 || !strings.Contains(res.stdout, "3 rounds in") {
			t.Errorf("%+v", res)
		}
	}
	if !strings.Contains(server.stdout, "3 RDMA_READ_WITH_INV") {
		t.Errorf("the server printed %s", server.stdout)
	}
}

func TestRpingJSONAndTrace(t *testing.T) {
	file := filepath.Join(t.TempDir(), "trace.json")
	client, _ := rpingPair(t, []string{"-c", "5", "--server-inv"}, "--json", "--trace", file)
	var got cli.Report
	if err := json.Unmarshal([]byte(client.stdout), &got); err != nil {
		t.Fatalf("%v: %+v", err, client)
	}
	if got.Provider != "iwarp" || got.Calls != 5 || got.Stats.RegMR != 10 || got.Stats.RemoteInv != 10 || got.Stats.LocalInv != 0 {
		t.Errorf("got %+v", got)
	}
	spans, err := os.ReadFile(file)
	if n := strings.Count(string(spans), `"Name":"wc_`); err != nil || uint64(n) != got.Stats.Completions {
		t.Errorf("%d spans for %d completions (%v)", n, got.Stats.Completions, err)
	}
}

func TestRpingFailures(t *testing.T) {
	client, server := rpingPair(t, nil, "--size", "1m")
	if client.status != 1 || server.status != 1 || !strings.Contains(server.stderr, "the server's only 65536") {
		t.Errorf("with too large a size: client %+v, server %+v", client, server)
	}
	for _, args := range []string{
		"", "--listen", "127.0.0.1 --mode dma", "127.0.0.1 --size 0", "127.0.0.1 --fixed-mr --server-inv",
		"127.0.0.1 --duplex", "127.0.0.1 --mode bw --read-inv", "127.0.0.1 --persistent",
	} {
		if res := rpcping(t, append([]string{"rping"}, strings.Fields(args)...)...); res.status != 2 {
			t.Errorf("rping %s: %+v", args, res)
		}
	}
}
