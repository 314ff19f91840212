//go:build lab

package knfsd_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/otel/exporters/stdout/stdouttrace"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

// A span is as the SDK's stdout exporter writes it.
type span struct {
	Name                string
	SpanContext, Parent struct{ SpanID string }
	Attributes          []map[string]json.RawMessage
}

// attr returns an attribute in JSON, or "".
func (s span) attr(key string) string {
	for _, a := range s.Attributes {
		if value, ok := a[key]; ok {
			return string(value)
		}
	}
	return ""
}

// A summary counts the spans of a trace.
type summary struct {
	byName                     map[string]int
	completions, local, remote int
	xids                       []uint32
}

// summarize reads a trace, and checks that each MR that a call registered was invalidated once.
func summarize(t *testing.T, trace []byte) summary {
	t.Helper()
	sum := summary{byName: map[string]int{}}
	children := map[string][]span{}
	for line := range bytes.Lines(trace) {
		var s span
		if err := json.Unmarshal(line, &s); err != nil {
			t.Fatalf("%v: %s", err, line)
		}
		var xid uint32
		if json.Unmarshal([]byte(s.attr("onc_rpc.xid")), &xid) == nil {
			sum.xids = append(sum.xids, xid)
		}
		if !strings.HasPrefix(s.Name, "wc_") {
			continue
		}
		if s.attr("rdma.cq.id") == "" || s.attr("rdma.completion.id") == "" || s.attr("rdma.wc.status") == "" {
			t.Fatalf("a span lacks its completion ID or status: %s", line)
		}
		sum.completions++
		sum.byName[s.Name]++
		children[s.Parent.SpanID] = append(children[s.Parent.SpanID], s)
	}
	for _, spans := range children {
		registered := map[string]string{} // from an MR's ID to its key
		for _, s := range spans {
			if s.Name == "wc_fastreg" {
				registered[s.attr("rdma.completion.id")] = s.attr("rdma.rkey")
			}
		}
		for _, s := range spans {
			before := len(registered)
			switch key := s.attr("rdma.invalidated_rkey"); {
			case strings.HasPrefix(s.Name, "wc_li"):
				sum.local++
				if delete(registered, s.attr("rdma.completion.id")); len(registered) == before {
					t.Errorf("%s of MR %s, which its call did not hold", s.Name, s.attr("rdma.completion.id"))
				}
			case key != "":
				// The late reply to a cancelled call can name a key that has had its LOCAL_INV.
				maps.DeleteFunc(registered, func(_, k string) bool { return k == key })
				sum.remote += before - len(registered)
			}
		}
		if len(registered) > 0 {
			t.Errorf("these MRs and keys were never invalidated: %v", registered)
		}
	}
	return sum
}

func (sum summary) checkCounts(t *testing.T, completions, regMR, localInv, remoteInv int) {
	t.Helper()
	t.Logf("spans: %v; %d remote invalidations", sum.byName, sum.remote)
	got, want := [...]int{sum.completions, sum.byName["wc_fastreg"], sum.local, sum.remote}, [...]int{completions, regMR, localInv, remoteInv}
	if got != want || regMR == 0 || regMR != localInv+remoteInv {
		t.Errorf("completions, registrations, local and remote invalidations: the spans have %v and the counters %v", got, want)
	}
}

func (sum summary) checkXIDs(t *testing.T, knfsd []lab.Event) {
	t.Helper()
	var want []uint32
	for _, e := range knfsd {
		want = append(want, xidOf(t, e))
	}
	slices.Sort(want)
	if got := slices.Sorted(slices.Values(sum.xids)); !slices.Equal(got, slices.Compact(want)) {
		t.Errorf("the spans have the XIDs\n%x\nand knfsd's trace\n%x", got, want)
	}
}

func TestTraceFile(t *testing.T) {
	eachClient(t, func(t *testing.T, c *client) {
		data := noise(5<<20 + 1)
		for _, copy := range []func(*testing.T, []byte, string, ...string) report{c.put, c.get} {
			file := filepath.Join(lab.TempDir(t), "trace.json")
			knfsd := c.Trace(t, "rpcrdma:svcrdma_decode_rqst")
			stats := copy(t, data, c.remote("file"), "--trace", file).Stats
			trace, err := os.ReadFile(file)
			if err != nil {
				t.Fatal(err)
			}
			sum := summarize(t, trace)
			sum.checkCounts(t, stats.Completions, stats.RegMR, stats.LocalInv, stats.RemoteInv)
			sum.checkXIDs(t, knfsd.Stop(t))
		}
	})
}

// A call's MRs end in one of three ways: the reply invalidates them, a
// LOCAL_INV follows the reply, or a cancelled call waits for a LOCAL_INV.
func TestUnmapping(t *testing.T) {
	eachClient(t, func(t *testing.T, c *client) {
		var trace bytes.Buffer
		exporter, err := stdouttrace.New(stdouttrace.WithWriter(&trace))
		if err != nil {
			t.Fatal(err)
		}
		c.Run(t, "touch %s/file", c.dir)
		file, data := c.handle(t, "file"), noise(100_001)
		knfsd := c.Trace(t, "rpcrdma:svcrdma_decode_rqst")
		s := c.dial(t, &xprt.Config{Telemetry: xprt.Telemetry{TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSyncer(exporter))}})

		write(t, s, file, 0, oncrpc.Payload(data), 0)    // one key, which knfsd invalidates
		write(t, s, file, 0, oncrpc.Payload(data), 8192) // two keys, so it invalidates neither

		// With no exports cached and mountd stopped, knfsd holds the call.
		resume := "kill -CONT $(pidof rpc.mountd)"
		t.Cleanup(func() { c.Run(t, resume) })
		c.Run(t, "kill -STOP $(pidof rpc.mountd); exportfs -f")
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
		defer cancel()
		abandoned := make([]byte, len(data))
		if _, err := s.read(ctx, file, 0, abandoned); !errors.Is(err, context.DeadlineExceeded) || !errors.Is(err, xprt.ErrMayHaveRun) {
			t.Fatalf("the held call ended with %v", err)
		}
		c.Run(t, resume)
		for start := time.Now(); s.Stats().InFlight > 0; time.Sleep(10 * time.Millisecond) {
			if time.Since(start) > time.Minute {
				t.Fatal("the cancelled call's credit did not come back")
			}
		}
		if got, err := s.read(t.Context(), file, 0, make([]byte, len(data))); err != nil || !bytes.Equal(got, data) {
			t.Errorf("the next call read %d wrong bytes (%v)", len(got), err)
		}
		if !bytes.Equal(abandoned, make([]byte, len(data))) {
			t.Error("knfsd's late Write reached a cancelled call's buffer")
		}

		if err := s.Close(); err != nil {
			t.Error(err)
		}
		stats, sum := s.Stats(), summarize(t, trace.Bytes())
		sum.checkCounts(t, int(stats.Completions), int(stats.RegMR), int(stats.LocalInv), int(stats.RemoteInv))
		sum.checkXIDs(t, knfsd.Stop(t))
		for _, name := range []string{"wc_li", "wc_li_done", "wc_li_wake"} {
			if sum.byName[name] == 0 {
				t.Errorf("no %s span", name)
			}
		}
		// On rxe and siw, ibv withholds remote invalidation, and the late Write costs its connection.
		if c.provider != "ibv" && (sum.remote == 0 || stats.Reconnects != 0) {
			t.Errorf("%d remote invalidations and %d reconnects; want some and none", sum.remote, stats.Reconnects)
		}
	})
}
