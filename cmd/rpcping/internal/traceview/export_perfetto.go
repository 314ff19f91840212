package traceview

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/flight"
)

const (
	// maxLanes bounds the tracks of one group, and maxProcesses the programs.
	// Beyond them, spans share tracks.
	maxLanes     = 1000
	maxProcesses = 4096
)

// A perfettoFormat writes the JSON trace event format, which Perfetto and
// chrome://tracing open. Each program is a process. Events on one thread must
// not overlap, so each group of spans gets as many threads as it needs.
type perfettoFormat struct {
	out       *bufio.Writer
	begun     bool
	processes map[string]*process
}

type process struct {
	id    int
	lanes [len(groupNames)][]time.Time // when each is free again
}

var groupNames = [...]string{"connections", "calls made", "calls served", "work requests"}

type traceEvent struct {
	Name     string      `json:"name"`
	Category string      `json:"cat,omitempty"`
	Phase    string      `json:"ph"`
	Time     json.Number `json:"ts"`
	Duration json.Number `json:"dur,omitempty"`
	Process  int         `json:"pid"`
	Thread   int         `json:"tid"`
	Args     attributes  `json:"args"`
}

func microseconds(ns int64) json.Number { return json.Number(fmt.Sprintf("%d.%03d", ns/1000, ns%1000)) }

func (f *perfettoFormat) add(s *jsonSpan) {
	group := 3
	switch {
	case s.Name == flight.ConnectionSpan:
		group = 0
	case s.SpanKind == kindClient:
		group = 1
	case s.SpanKind == kindServer:
		group = 2
	}
	p := f.process(s.Resource)
	args := attributes{"trace_id": rawText(s.SpanContext.TraceID), "span_id": rawText(s.SpanContext.SpanID), "parent_id": rawText(s.Parent.SpanID)}
	maps.Copy(args, s.Attributes)
	f.write(traceEvent{
		Name: s.Name, Category: groupNames[group], Phase: "X", Process: p.id, Thread: f.thread(p, group, s),
		Time: microseconds(s.StartTime.UnixNano()), Duration: microseconds(int64(s.EndTime.Sub(s.StartTime))), Args: args,
	})
}

func (f *perfettoFormat) process(resource attributes) *process {
	name := strings.TrimSpace(fmt.Sprintf("%.64s %.64s %.16s", resource.text("service.name"), resource.text("host.name"), resource["process.pid"]))
	if f.processes[name] == nil && len(f.processes) >= maxProcesses {
		name = ""
	}
	p := f.processes[name]
	if p == nil {
		p = &process{id: len(f.processes) + 1}
		f.processes[name] = p
		f.write(traceEvent{Name: "process_name", Phase: "M", Time: "0", Process: p.id, Args: attributes{"name": rawText(cmp.Or(name, "unknown"))}})
	}
	return p
}

// thread returns a thread of the group that is free for s.
func (f *perfettoFormat) thread(p *process, group int, s *jsonSpan) int {
	lanes := &p.lanes[group]
	lane := slices.IndexFunc(*lanes, s.StartTime.After)
	isNew := lane < 0 && len(*lanes) < maxLanes
	if isNew {
		lane, *lanes = len(*lanes), append(*lanes, time.Time{})
	} else if lane < 0 {
		lane = maxLanes - 1
	}
	(*lanes)[lane] = s.EndTime.Add(time.Microsecond) // viewers round the times
	id := (p.id*len(groupNames)+group)*maxLanes + lane
	if isNew {
		f.write(traceEvent{Name: "thread_name", Phase: "M", Time: "0", Process: p.id, Thread: id, Args: attributes{"name": rawText(groupNames[group])}})
	}
	return id
}

func (f *perfettoFormat) write(e traceEvent) {
	f.separate(",")
	_ = json.NewEncoder(f.out).Encode(e) // f.out keeps the error
}

// separate writes the start of the object, or after that s.
func (f *perfettoFormat) separate(s string) {
	if !f.begun {
		f.begun, s = true, `{"displayTimeUnit":"ns","traceEvents":[`+"\n"
	}
	fmt.Fprint(f.out, s)
}

func (f *perfettoFormat) close() {
	f.separate("")
	fmt.Fprintln(f.out, "]}")
}
