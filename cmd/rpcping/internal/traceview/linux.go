package traceview

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/trace"
)

// maxEventLine is longer than any line of a tracepoint.
const maxEventLine = 4096

var (
	// eventForm splits a tracepoint's line into its context, its side, its name and its fields.
	eventForm = regexp.MustCompile(`^(|.*?\s)(?:rpcrdma:)?(xprtrdma|svcrdma)_(\w+):(.*)`)

	// contextForm finds the thread, its CPU, the time and its unit, in the layouts
	// of tracefs, "trace-cmd report" and "perf script".
	contextForm = regexp.MustCompile(`(\d{1,9})\s+(?:\([ \d-]+\)\s+)?` + // the thread, and its group
		`(?:\[0*(\d+)\]\S*\s+(?:\S+\s+)?` + // the CPU in brackets, and flags
		`|(\d+)[^\s\d]\S*\s+` + // or as in the latency format
		`|(\d+) \S+ \w+ \w+ \[\w+\] )?` + // or as in its verbose form; or none
		`(\d+(?:\.\d+)?)(us|ms)?\W?(?: \(\+\S+\))?:\s*(?:\(\+\d+\)\s*)?$`) // the time, and a mark or a difference

	// gapForm fits the lines with which those programs say that a CPU's events were lost.
	gapForm = regexp.MustCompile(`CPU:(\d+) \[(?:LOST )?(\d*) ?EVENTS|##### CPU (\d+) buffer started|\[0*(\d+)\].*PERF_RECORD_LOST lost (\d+)`)

	// overwrittenForm fits the header that says how many events tracefs still has.
	overwrittenForm = regexp.MustCompile(`^# (?:entries-in-buffer/entries-written: |latency: \d+ us, #)(\d+)/(\d+)`)

	// numbersForm fits a line of tracefs with the option raw or hex.
	numbersForm = regexp.MustCompile(`^\w+ \w+ \w+ type: \d+\s*$`)
)

var (
	errNoContext = errors.New("its tracepoints lack their threads and times; set the options context-info, noraw and nohex in tracefs")
	errNoUnit    = errors.New("its times are ticks of a clock with no unit; record it again with the trace_clock local, global or mono")
	errRawFields = errors.New("its tracepoints' fields are raw; run \"trace-cmd report\" without -R, or set the option nofields in tracefs")
)

// An event is one line of a tracepoint.
type event struct {
	thread int
	worker bool // the thread is one of the kernel's workers
	at     time.Duration
	name   string // without xprtrdma_ or svcrdma_
	fields []string
}

// field returns what follows prefix in the first field that has it.
func (e *event) field(prefix string) string {
	for _, f := range e.fields {
		if value, ok := strings.CutPrefix(f, prefix); ok {
			return value
		}
	}
	return ""
}

func (e *event) number(prefix string) uint32 {
	n, _ := strconv.ParseUint(e.field(prefix), 0, 32)
	return uint32(n)
}

// A cid names a work request. An MR's ID is apart from the others, and is known
// before its queue is.
type cid struct {
	mr     bool
	cq, id uint32
}

func (e *event) cid() cid {
	if e.field("mr.id=") != "" {
		return cid{mr: true, id: e.number("mr.id=")}
	}
	return cid{cq: e.number("cq.id="), id: e.number("cid=")}
}

type post struct {
	end *End
	at  time.Duration
}

// A linuxParser follows calls through the tracepoints of Linux's client and
// server. Linux signals few of its requests, and only those become spans.
type linuxParser struct {
	*builder
	used  int           // lines
	last  time.Duration // the time of the latest
	begun []*End

	refusal error // why tracepoints could not be used

	// A gap is where some of a CPU's events were lost, after its last.
	lastOnCPU                 map[string]time.Duration
	gaps, lostEvents, leftOut int

	callbacks []time.Duration // when the server sent each

	posts    map[cid]post
	receives map[int]Span // the last that each of the client's threads completed
	tasks    map[string]*End

	arrivals map[cid]time.Duration // of the server's Receives
	requests map[cid]*End          // by their Receive
	threads  map[int]*End          // what each of the server's is working on
}

func newLinuxParser(b *builder) *linuxParser {
	return &linuxParser{
		builder: b, lastOnCPU: map[string]time.Duration{}, posts: map[cid]post{}, receives: map[int]Span{}, tasks: map[string]*End{},
		arrivals: map[cid]time.Duration{}, requests: map[cid]*End{}, threads: map[int]*End{},
	}
}

func (p *linuxParser) line(text []byte) {
	if len(text) > maxEventLine {
		return
	}
	line := string(text)
	var m []string
	if strings.Contains(line, "rdma_") {
		m = eventForm.FindStringSubmatch(line)
	}
	if m == nil {
		p.other(line)
		return
	}
	e := &event{name: m[3], fields: strings.Fields(m[4])}
	cpu, err := e.parseContext(m[1])
	if err == nil && cmp.Or(e.field("cq_id="), e.field("task_id=")) != "" {
		err = errRawFields
	}
	if err != nil {
		p.refusal = cmp.Or(p.refusal, err)
		return
	}
	p.used++
	p.last, p.lastOnCPU[cpu] = max(p.last, e.at), e.at
	switch {
	case strings.HasPrefix(e.name, "wc_"):
		p.completion(e, m[2] == "svcrdma")
	case m[2] == "svcrdma":
		p.server(e)
	default:
		p.client(e)
	}
}

// parseContext takes what precedes an event's name.
func (e *event) parseContext(context string) (cpu string, err error) {
	m := contextForm.FindStringSubmatch(context)
	if m == nil {
		return "", errNoContext
	}
	at, unit := m[5], m[6]
	if unit == "" && !strings.Contains(at, ".") {
		return "", errNoUnit
	}
	e.thread, _ = strconv.Atoi(m[1]) // contextForm has checked it
	e.worker = strings.Contains(context, "kworker")
	e.at, err = time.ParseDuration(at + cmp.Or(unit, "s"))
	return m[2] + m[3] + m[4], err
}

// other takes a line that is none of the transport's tracepoints.
func (p *linuxParser) other(line string) {
	if strings.HasPrefix(line, "{") {
		return // It is a span, of which there may be millions.
	}
	if m := gapForm.FindStringSubmatch(line); m != nil {
		lost, _ := strconv.Atoi(m[2] + m[5]) // It is 0 if the line does not say.
		p.lostEvents += lost
		p.gap(p.lastOnCPU[m[1]+m[3]+m[4]])
	} else if m := overwrittenForm.FindStringSubmatch(line); m != nil && m[1] != m[2] {
		p.Warnings = append(p.Warnings, fmt.Sprintf("the kernel kept only the last %.20s of %.20s events; read trace_pipe instead, or raise buffer_size_kb", m[1], m[2]))
	} else if numbersForm.MatchString(line) {
		p.refusal = cmp.Or(p.refusal, errNoContext)
	}
}

// gap forgets the calls that were under way at any time since from. Events of
// theirs may be missing, which would make them seem slow or unanswered.
func (p *linuxParser) gap(from time.Duration) {
	p.gaps++
	for n := len(p.Ends); n > 0 && p.Ends[n-1].Start+p.Ends[n-1].Replied > from; n-- {
		p.Ends = p.Ends[:n-1]
		p.leftOut++
	}
	for _, end := range p.begun {
		if end.Replied == 0 {
			p.leftOut++
		}
	}
	p.begun, p.callbacks = nil, nil
	clear(p.posts)
	clear(p.receives)
	clear(p.tasks)
	clear(p.arrivals)
	clear(p.requests)
	clear(p.threads)
}

func (p *linuxParser) completion(e *event, server bool) {
	name := strings.TrimSuffix(strings.TrimSuffix(e.name, "_flush"), "_err")
	if name == "wc_reply" {
		name = "wc_write"
	}
	span := Span{
		Name: p.text(name), Status: p.text(cmp.Or(e.field("status="), Success)),
		CQ: e.number("cq.id="), ID: e.cid().id, Bytes: e.number("received=") + e.number("totalbytes="),
	}
	p.count(span)
	switch posted, ok := p.posts[e.cid()]; {
	case server && name == "wc_recv":
		p.arrivals[e.cid()] = e.at
	case name == "wc_receive":
		p.receives[e.thread] = span
	case ok:
		delete(p.posts, e.cid())
		posted.end.add(span, posted.at, e.at)
	}
}

// add gives the end a span between two absolute times.
func (e *End) add(s Span, from, to time.Duration) {
	s.Start, s.Duration = max(0, from-e.Start), max(0, to-from)
	e.Spans = append(e.Spans, s)
	e.Duration = max(e.Duration, s.Start+s.Duration)
	if s.Status != Success {
		e.Error = s.Status
	}
}

func (p *linuxParser) client(e *event) {
	task := p.text(e.field("task:"))
	end := p.tasks[task]
	switch {
	case e.name == "mr_map" || e.name == "marshal":
		// A task's number is used again, also after its call was given up.
		if end == nil || end.Replied > 0 || e.name == "marshal" && end.Chunks != "" && end.XID != e.number("xid=") {
			end = &End{Start: e.at}
			p.tasks[task] = end
		}
		if e.name == "marshal" && len(e.fields) > 4 {
			if end.Chunks == "" {
				p.begun = append(p.begun, end)
			}
			end.XID, end.Chunks = e.number("xid="), p.text(chunksOf(strings.Join(e.fields[4:], " ")))
		}
	case end == nil:
	case e.name == "mr_fastreg" || e.name == "mr_localinv":
		p.posts[e.cid()] = post{end, e.at}
	case e.name == "post_send":
		p.posts[e.cid()] = post{end, e.at}
		end.Map = cmp.Or(end.Map, max(0, e.at-end.Start))
	case e.name == "reply" && end.Replied == 0:
		end.XID, end.Replied = e.number("xid="), max(1, e.at-end.Start)
		end.Duration = max(end.Duration, end.Replied)
		if receive, ok := p.receives[e.thread]; ok {
			end.add(receive, end.Start+end.Map, e.at)
		}
		p.Ends = append(p.Ends, end)
	}
}

// chunksOf puts the kinds in xprtrdma_marshal, such as "read list/inline", in
// the words of our spans.
func chunksOf(kinds string) string {
	var words []string
	for kind := range strings.SplitSeq(kinds, "/") {
		word := map[string]string{"read list": "read", "*read list": "position-zero", "write list": "write", "reply chunk": "reply"}[kind]
		if word != "" {
			words = append(words, word)
		}
	}
	return cmp.Or(strings.Join(words, "+"), "inline")
}

func (p *linuxParser) server(e *event) {
	end := p.threads[e.thread]
	switch {
	case e.name == "decode_rqst":
		end = &End{Server: true, XID: e.number("xid="), Start: cmp.Or(p.arrivals[e.cid()], e.at)}
		delete(p.arrivals, e.cid())
		end.add(Span{Name: "wc_receive", Status: Success, CQ: e.cid().cq, ID: e.cid().id}, end.Start, end.Start)
		p.requests[e.cid()], p.threads[e.thread] = end, end
		p.begun = append(p.begun, end)
	case e.name == "read_finished": // any thread may go on with the call
		p.threads[e.thread] = p.requests[e.cid()]
	case end == nil && e.name == "post_send" && e.worker: // Replies are sent by the threads of nfsd.
		p.callbacks = append(p.callbacks, e.at)
	case end == nil:
	case e.name == "post_read_chunk":
		p.posts[e.cid()] = post{end, e.at}
	case e.name == "post_write_chunk" || e.name == "post_reply_chunk" || e.name == "post_send":
		p.posts[e.cid()] = post{end, e.at}
		if end.Replied == 0 {
			end.Replied = max(1, e.at-end.Start)
			p.Ends = append(p.Ends, end)
		}
		end.Duration = max(end.Duration, e.at-end.Start, end.Replied)
		if e.name == "post_send" {
			delete(p.threads, e.thread)
		}
	}
}

// finish adds the calls that had no reply when the trace ended.
func (p *linuxParser) finish() {
	if p.gaps > 0 {
		p.Warnings = append(p.Warnings, fmt.Sprintf("the kernel lost events, at least %d in %s; that leaves out %s under way then; raise buffer_size_kb",
			max(p.lostEvents, p.gaps), units.Plural(p.gaps, "gap"), units.Plural(p.leftOut, "call")))
	}
	for _, end := range p.begun {
		if end.Replied > 0 {
			continue
		}
		if end.Server && len(p.callbacks) > 0 && p.callbacks[0] <= end.Start {
			p.callbacks = p.callbacks[1:] // The reply to a callback arrives as a call does.
			continue
		}
		end.Duration = max(end.Duration, p.last-end.Start)
		end.Replied, end.WaitingFor = end.Duration, trace.ForReply.String()
		if end.Server {
			end.WaitingFor = trace.ForHandler.String()
		}
		p.Ends = append(p.Ends, end)
	}
}
