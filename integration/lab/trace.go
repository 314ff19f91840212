//go:build linux

package lab

import (
	"regexp"
	"strings"
	"testing"
)

const tracefs = "cd /sys/kernel/tracing; "

// A Trace records the guest kernel's tracepoints. A guest has one at a time.
type Trace struct {
	Text string // the trace as the kernel prints it, set by Stop

	g *Guest
}

// An Event is one tracepoint's record.
type Event struct {
	Name string // such as svcrdma_decode_rqst
	Text string // what follows the name
}

// Field returns the value that Text gives as name=value, or "".
func (e Event) Field(name string) string {
	for word := range strings.FieldsSeq(e.Text) {
		if value, ok := strings.CutPrefix(word, name+"="); ok {
			return value
		}
	}
	return ""
}

// Trace starts recording events, named as in tracefs's set_event: "rpcrdma:*", "nfsd:nfsd_read_start".
func (g *Guest) Trace(t testing.TB, events ...string) *Trace {
	t.Helper()
	g.Run(t, tracefs+"echo 16384 >buffer_size_kb; : >trace; echo %s >set_event", Quote(events...))
	t.Cleanup(func() { g.Run(t, tracefs+": >set_event") })
	return &Trace{g: g}
}

var (
	eventLine   = regexp.MustCompile(`(?m) \d+\.\d{6}: (\w+): (.*)$`)
	eventCounts = regexp.MustCompile(`entries-in-buffer/entries-written: (\d+)/(\d+)`)
)

// Stop ends the recording and returns its events. The test ends if any were lost.
func (tr *Trace) Stop(t testing.TB) []Event {
	t.Helper()
	tr.Text = tr.g.Run(t, tracefs+": >set_event; cat trace")
	if n := eventCounts.FindStringSubmatch(tr.Text); n == nil || n[1] != n[2] {
		t.Fatalf("the kernel's trace is not complete: %q", n)
	}
	var events []Event
	for _, m := range eventLine.FindAllStringSubmatch(tr.Text, -1) {
		events = append(events, Event{Name: m[1], Text: m[2]})
	}
	return events
}
