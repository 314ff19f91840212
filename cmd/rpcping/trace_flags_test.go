package main

import (
	"encoding/json"
	"io"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/tracecmd"
	"github.com/xprtrdma/xprtrdma/internal/loopback"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/xprt"
)

func traceJSON(t *testing.T, args ...string) (r tracecmd.Report) {
	t.Helper()
	res := rpcping(t, append([]string{"trace", "--json"}, args...)...)
	if err := json.Unmarshal([]byte(res.stdout), &r); err != nil || res.status != cli.ExitOK {
		t.Fatalf("%+v: %v", res, err)
	}
	return r
}

func TestSlowTracesOnlyWhatStandsOut(t *testing.T) {
	dir := t.TempDir()
	file := func(name string) string { return filepath.Join(dir, name) }
	addr, stop := startServe(t, "--provider", "iwarp", "--slow", "1h", "--propagate", "--trace", file("server"))
	benchJSON(t, addr, "-c", "50", "--propagate", "--trace", file("all"))
	benchJSON(t, addr, "-c", "50", "--slow", "1h", "--trace", file("none"))
	c, err := xprt.Dial(t.Context(), iwarp.New(nil), addr, nil)
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	unknown := rpcmsg.Call{Method: rpcmsg.Method{Program: 1, Procedure: 1}}
	if _, err := c.RoundTrip(t.Context(), &xprt.Call{Msg: unknown.Append(nil)}); err != nil {
		t.Fatal(err)
	}
	benchJSON(t, addr, "-c", "3", "--slow", "1ns", "--trace", file("slow"))
	stop()

	if text, err := os.ReadFile(file("none")); err != nil || len(text) != 0 {
		t.Errorf("with no slow call, the file has %q, %v", text, err)
	}
	if r := traceJSON(t, file("server")); r.Calls != 1 || r.Seen != "server" || r.Slowest[0].Error != "PROG_UNAVAIL" || r.Parts["total"].Share != 1 {
		t.Errorf("the server kept %+v", r)
	}
	if r := traceJSON(t, file("slow")); r.Calls != 3 || r.Files[0].Completions != 3 {
		t.Errorf("the client kept %+v", r)
	}
}

func TestTraceExportsAndSumsUpCompletionsWithNoCall(t *testing.T) {
	file := filepath.Join(t.TempDir(), "trace.json")
	rpingPair(t, []string{"-c", "2"}, "--trace", file)
	if res := rpcping(t, "trace", file); res.status != cli.ExitOK || !strings.Contains(res.stdout, "\nwc_receive ") {
		t.Errorf("%+v", res)
	}
	for format, want := range map[string]string{"otlp": `{"resourceSpans":`, "perfetto": `"traceEvents":`} {
		res := rpcping(t, "trace", "--export", format, file, linuxTrace)
		if res.status != cli.ExitOK || !strings.Contains(res.stdout, want) || !strings.Contains(res.stdout, "svcrdma") || !strings.HasPrefix(res.stdout, "{") {
			t.Errorf("%s: %+v", format, res)
		}
	}
}

func TestServeMetrics(t *testing.T) {
	status := netip.AddrPortFrom(loopback.Addr(), 19465).String()
	addr, _ := startServe(t, "--provider", "iwarp", "--metrics", status)
	benchJSON(t, addr, "--op", "echo", "--size", "32k", "-c", "20")
	get := func(path string) string {
		resp, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Get("http://" + status + path)
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		body, err := io.ReadAll(resp.Body)
		if err != nil || resp.StatusCode != http.StatusOK {
			t.Fatalf("%s: %s, %v", path, resp.Status, err)
		}
		return string(body)
	}

	parser := expfmt.NewTextParser(model.LegacyValidation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(get("/metrics")))
	if err != nil {
		t.Fatal(err)
	}
	durations := families["rpc_server_call_duration_seconds"].GetMetric()
	if len(durations) == 0 || durations[0].GetHistogram().GetSampleCount() == 0 || families["rpcrdma_operation_io_bytes_total"] == nil {
		t.Errorf("the durations are %v", durations)
	}
	if page := get("/"); !strings.Contains(page, "test/ECHO") || get("/healthz") != "ok\n" {
		t.Errorf("the page is %s", page)
	}
	file := filepath.Join(t.TempDir(), "recorder.json")
	if err := os.WriteFile(file, []byte(get("/trace")), 0o666); err != nil {
		t.Fatal(err)
	}
	if r := traceJSON(t, file); r.Files[0].Served < 20 || r.Files[0].Completions < 60 {
		t.Errorf("the recorder holds %+v", r.Files)
	}
}
