package main

import (
	"encoding/json"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
)

func TestDemo(t *testing.T) {
	slow(t)
	res := rpcping(t, "demo")
	if res.status != cli.ExitOK || res.stderr != "" {
		t.Fatalf("%+v", res)
	}
	for _, want := range []string{
		`over iwarp`, `null +1 +inline +[1-9]`, `write 1 MiB +4 +Read chunk `, `read 1 MiB +4 +Write chunk `, `long call, Reply chunk`,
		`wc_fastreg +\d+ +\d+ .*█`, `wc_send +\d+ +\d+ `, `wc_receive +\d+`, `wc_li_done +\d+`, `wc_read +\d+`, `wc_write +\d+`,
		`served by NFS 4.1 and read back: 101 files, 8.39 MiB`,
		`It kept [1-9]\d* calls? over 50ms`,
	} {
		if !regexp.MustCompile(want).MatchString(res.stdout) {
			t.Errorf("nothing matches %q in:\n%s", want, res.stdout)
		}
	}
}

func TestDemoWithTraceAndJSON(t *testing.T) {
	path := filepath.Join(t.TempDir(), "demo.json")
	res := rpcping(t, "demo", "--json", "--trace", path)
	var r cli.Report
	if err := json.Unmarshal([]byte(res.stdout), &r); err != nil || res.status != cli.ExitOK {
		t.Fatalf("%+v: %v", res, err)
	}
	if spans := completionSpans(t, path); spans != r.Stats.Completions || r.Calls == 0 || r.Provider != "iwarp" {
		t.Errorf("%d spans, and %+v", spans, r)
	}
}
