package traceview

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"
)

const us = time.Microsecond

// span is a line of a trace. Its times are microseconds into the given year.
func span(name string, id, parent, kind, year, from, to int, attributes string) string {
	at := func(n int) string {
		return time.Date(year, 1, 1, 0, 0, 0, n*1000, time.UTC).Format(time.RFC3339Nano)
	}
	return fmt.Sprintf(`{"Name":%q,"SpanContext":{"SpanID":"%016x"},"Parent":{"SpanID":"%016x"},"SpanKind":%d,"StartTime":%q,"EndTime":%q,"Attributes":[%s]}`+"\n",
		name, id, parent, kind, at(from), at(to), attributes)
}

const succeeded = `{"rdma.wc.status":"SUCCESS"},{"rdma.cq.id":3},{"rdma.completion.id":4}`

var clientTrace = span("wc_receive", 11, 1, 1, 2020, 30, 900, succeeded) +
	span("p/ECHO", 1, 0, 3, 2020, 0, 1000, `{"onc_rpc.xid":4000000000},{"rpcrdma.wait_ns":20000},{"rpcrdma.map_ns":10000}`) +
	span("wc_li_done", 12, 1, 1, 2020, 901, 960, succeeded) +
	span("wc_receive", 13, 2, 1, 2020, 2000, 2000, `{"rdma.wc.status":"WR_FLUSH_ERR"}`) +
	span("rpcrdma.connection", 2, 0, 1, 2020, 0, 2000, "")

// serverTrace has two Reads that overlap, and its XID in the older SDKs' form.
func serverTrace(year int) string {
	return span("wc_read", 21, 1, 1, year, 110, 200, succeeded) +
		span("wc_read", 22, 1, 1, year, 150, 310, succeeded) +
		span("wc_send", 23, 1, 1, year, 600, 950, succeeded) +
		span("p/ECHO", 1, 0, 2, year, 100, 950, `{"Key":"onc_rpc.xid","Value":{"Type":"INT64","Value":4000000000}}`)
}

func read(t *testing.T, text string) *File {
	t.Helper()
	f, err := Read(t.Context(), strings.NewReader(text), 1000)
	if err != nil {
		t.Fatal(err)
	}
	return f
}

func TestBreakdown(t *testing.T) {
	client := read(t, clientTrace)
	if client.Completions != 3 || client.Failures["WR_FLUSH_ERR"] != 1 || len(client.Ends) != 1 {
		t.Fatalf("read %+v", client)
	}
	alone := Breakdown{CreditWait: 20 * us, Registration: 10 * us, WireAndServer: 870 * us, Invalidation: 60 * us, Finish: 40 * us}
	if got := Join(client.Ends)[0].Breakdown(); got != alone {
		t.Errorf("the client alone: %v, want %v", got, alone)
	}

	joined := alone
	joined[WireAndServer], joined[Server], joined[Wire] = 0, 300*us, 570*us
	for year, wantOffset := range map[int]time.Duration{2020: 100 * us, 1999: 215 * us} {
		server := read(t, serverTrace(year))
		if got, want := Join(server.Ends)[0].Breakdown(), (Breakdown{Server: 300 * us, Wire: 550 * us}); got != want {
			t.Errorf("the server alone: %v, want %v", got, want)
		}
		calls := Join(slices.Concat(server.Ends, client.Ends))
		if len(calls) != 1 || calls[0].Breakdown() != joined {
			t.Fatalf("server in %d: %d calls, the first %v, want %v", year, len(calls), calls[0].Breakdown(), joined)
		}
		if offset, exact := calls[0].ServerOffset(); offset != wantOffset || exact != (year == 2020) {
			t.Errorf("server in %d: offset %v, exact %v", year, offset, exact)
		}
	}
}

func TestJoinWithRepeatedXIDs(t *testing.T) {
	client := &End{XID: 1, procedure: [3]int64{9, 1, 2}}
	lost := &End{XID: 1, Server: true, Start: 1}
	answered := &End{XID: 1, Server: true, Start: 2}
	other := &End{XID: 1, Server: true, Start: 3, procedure: [3]int64{9, 1, 3}}
	calls := Join([]*End{other, answered, lost, client})
	if want := []Call{{client, answered}, {nil, lost}, {nil, other}}; !slices.Equal(calls, want) {
		t.Errorf("got %v, want %v", calls, want)
	}
	if best := BestKnown(calls); !slices.Equal(best, calls[:1]) {
		t.Errorf("the best known are %v", best)
	}
}

// The file is from a Linux client and server on one machine: a WRITE and a READ
// of 64 KiB, and the calls around them.
func TestLinux(t *testing.T) {
	text, err := os.ReadFile("testdata/linux-6.12.txt")
	if err != nil {
		t.Fatal(err)
	}
	calls := Join(read(t, string(text)).Ends)
	var chunks []string
	for _, c := range BestKnown(calls) {
		chunks = append(chunks, c.Client.Chunks)
	}
	if got := strings.Join(chunks, " "); len(calls) != 7 || got != "inline reply inline read inline inline write" {
		t.Fatalf("%d calls, of which these are joined: %s", len(calls), got)
	}
	if got, want := calls[1].Breakdown()[Invalidation], (790365-789318)*us; got != want {
		t.Errorf("three LOCAL_INVs took %v, want %v", got, want)
	}
	// Another thread goes on with the WRITE once its data is in.
	write, server := calls[3], (838404-821786)*us-(829411-822842)*us
	want := Breakdown{Registration: (821267 - 820979) * us, Server: server, Wire: (838961-821267)*us - server}
	if write.Client.XID != 0xbc50d1bb || write.Breakdown() != want {
		t.Errorf("XID %#x: %v, want %v", write.Client.XID, write.Breakdown(), want)
	}
}

func TestLinuxLineForms(t *testing.T) {
	for name, prefix := range map[string]string{
		"tracefs":             "  nfsd-198     [000] .N...    28.%06d: ",
		"record-tgid":         "  nfsd-198   (-------) [000] .....    28.%06d: ",
		"noirq-info":          "  nfsd-198     [000]     28.%06d: ",
		"the clock tai":       "  nfsd-198     [000] .N... 1798884439.%06d: ",
		"latency-format":      "  nfsd-198       0..... 1055%dus!: ",
		"latency, no mark":    "  nfsd-198       0.N... 1055%dus : ",
		"latency and verbose": "  nfsd     198   0 0 00000000 0000000e [00cc58af] 1059.%dms (+0.182ms): ",
		"trace-cmd --date":    "  nfsd-198   [000] 1798884453.%06d: ",
		"trace-cmd -t":        "  nfsd-198   [000] 1798884453.%06d031: ",
		"trace-cmd -l":        "  nfsd-198     0..... 1798884453.%06d: ",
		"trace-cmd --ts-diff": "  nfsd-198   [000] 28.%06d: (+161)   ",
		"trace-cmd -B":        "inst:   nfsd-198   [000]    39.%06d: ",
		"a name with digits":  "  pool 7 2-198   [000]    39.%06d: ",
		"perf":                "  nfsd   198 [000]    28.%06d: rpcrdma:",
		"perf, by thread":     "  nfsd   198    28.%06d: rpcrdma:",
	} {
		f := read(t, fmt.Sprintf(prefix+"svcrdma_decode_rqst:  cq.id=4 cid=1 xid=0x10\n"+prefix+"svcrdma_post_send: cq.id=3 cid=2\r\n"+
			prefix+"svcrdma_wc_send_err: cq.id=3 cid=2 status=RETRY_EXC_ERR (12/0x0)\n", 100, 150, 400))
		if len(f.Ends) != 1 || f.Ends[0].XID != 16 || f.Ends[0].Replied != 50*us || f.Ends[0].Error != "RETRY_EXC_ERR" {
			t.Errorf("%s: %+v", name, f.Ends)
		}
	}
}

func TestLinuxTraceThatCannotBeReadSaysWhatToChange(t *testing.T) {
	for text, want := range map[string]string{
		"dd-232 [000] .N...  35559354586: xprtrdma_marshal: task:06@03 xid=0xedb60f4c":                     "trace_clock",
		"kw-4 [000] 28.3: xprtrdma_mr_unmap: mr_id=4\nkw-4 [000] 28.4: xprtrdma_wc_li: cq_id=2 status=0x0": "without -R",
		"dd-232 [000] ..... 13.388629: xprtrdma_marshal: task_id=0x6 (6) client_id=0x3 (3) xid=0xedb":      "nofields",
		"xprtrdma_wc_receive: cq.id=2 cid=1 status=SUCCESS (0/0x0) received=148":                           "context-info",
		"232 0 13388628612 type: 1975":                  "noraw",
		"000000e8 00000000 000000031e064284 type: 1975": "nohex",
	} {
		if _, err := Read(t.Context(), strings.NewReader(text+"\n"), 1000); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}

func TestNoCallIsBlamedForLostEvents(t *testing.T) {
	// Call 2's reply is lost on CPU 1, and so is the arrival of the call that its
	// thread answers next. Call 3's reply is lost too. Call 5 does hang.
	const text = `
 nfsd-1 [001] ..... 1.000000: svcrdma_decode_rqst: cq.id=4 cid=1 xid=0x1
 nfsd-1 [001] ..... 1.000100: svcrdma_post_send: cq.id=3 cid=1
 nfsd-1 [001] ..... 2.000000: svcrdma_decode_rqst: cq.id=4 cid=2 xid=0x2
 dd-9 [000] ..... 2.500000: xprtrdma_marshal: task:01@01 xid=0x3 hdr=28 xdr=84/0/0 pullup/inline
 nfsd-1 [000] ..... 9.000000: svcrdma_post_send: cq.id=3 cid=2
%s
 nfsd-1 [001] ..... 10.000000: svcrdma_decode_rqst: cq.id=4 cid=4 xid=0x4
 nfsd-1 [001] ..... 10.000100: svcrdma_post_send: cq.id=3 cid=4
 nfsd-1 [001] ..... 11.000000: svcrdma_decode_rqst: cq.id=4 cid=5 xid=0x5
 nfsd-2 [001] ..... 20.000000: svcrdma_post_recv: cq.id=4 cid=6
`
	for marker, lost := range map[string]string{
		"CPU:1 [LOST 2859 EVENTS]":                           "2859",
		"CPU:1 [LOST EVENTS]":                                "1",
		"CPU:1 [2859 EVENTS DROPPED]":                        "2859",
		"CPU:1 [EVENTS DROPPED]":                             "1",
		"##### CPU 1 buffer started ####":                    "1",
		" nfsd 1 [001] 9.500000: PERF_RECORD_LOST lost 2859": "2859",
	} {
		f := read(t, fmt.Sprintf(text, marker))
		var got []string
		for _, e := range f.Ends {
			got = append(got, fmt.Sprint(e.XID, e.WaitingFor))
		}
		warning := "at least " + lost + " in 1 gap; that leaves out 2 calls"
		if !slices.Equal(got, []string{"1", "4", "5handler"}) || !strings.Contains(fmt.Sprint(f.Warnings), warning) {
			t.Errorf("%s: the calls are %q, and the warnings %q", marker, got, f.Warnings)
		}
	}
	f := read(t, "# entries-in-buffer/entries-written: 255/1170   #P:1"+fmt.Sprintf(text, ""))
	if !strings.Contains(fmt.Sprint(f.Warnings), "the last 255 of 1170 events") {
		t.Errorf("the warnings are %q", f.Warnings)
	}
}

func TestReplyToACallbackIsNoCall(t *testing.T) {
	f := read(t, `
 kworker/u4:0-13 [000] ..... 48.462672: svcrdma_post_send: cq.id=3 cid=276 num_sge=1 inv_rkey=0x00000000
 nfsd-194 [000] ..... 48.476083: svcrdma_decode_rqst: cq.id=4 cid=205 xid=0x1 vers=1 credits=16 proc=RDMA_MSG hdrlen=28
 nfsd-194 [000] ..... 48.481648: svcrdma_decode_rqst: cq.id=4 cid=207 xid=0x2 vers=1 credits=128 proc=RDMA_MSG hdrlen=28
`)
	if len(f.Ends) != 1 || f.Ends[0].XID != 2 || f.Ends[0].WaitingFor != "handler" {
		t.Errorf("got %+v", f.Ends)
	}
}

func TestByPeer(t *testing.T) {
	// served is a call of 1 ms from the peer with that port.
	id := 0
	served := func(port int, attributes string) string {
		id++
		return span("nfs3/WRITE", id, 0, 2, 2020, 0, 1000, fmt.Sprintf(`{"onc_rpc.xid":%d},{"network.peer.address":"::1"},{"network.peer.port":%d}%s`, id, port, attributes))
	}
	text := served(1, `,{"error.type":"NFS3ERR_NOSPC"}`) + served(1, `,{"rpcrdma.network.retransmits":2}`) +
		served(2, "") + span("wc_read", 99, 3, 1, 2020, 0, 900, succeeded) +
		span("rpcrdma.connection", 98, 0, 1, 2020, 0, 1, `{"network.peer.address":"::1"},{"network.peer.port":2},{"rpcrdma.network.out_of_order":40}`) +
		served(3, `,{"rpcrdma.network.retransmits":9}`)
	f := read(t, text)
	calls := Join(f.Ends)
	var got []string
	for _, p := range ByPeer(calls, []*File{f}) {
		got = append(got, fmt.Sprint(p.Peer, " ", p.Calls, p.Errors, p.Lossy, p.LossIsTheCause()))
	}
	if want := []string{"[::1]:1 2 map[NFS3ERR_NOSPC:1] false false", "[::1]:2 1 map[] true true", "[::1]:3 1 map[] true false"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	for addr, want := range map[string]bool{"::1": true, "[::1]": true, "[::1]:1": true, "[::1]:2": false, "::2": false, "": false} {
		if calls[0].Involves(addr) != want {
			t.Errorf("the first call involves %q: %v", addr, !want)
		}
	}
}

func TestBadFiles(t *testing.T) {
	for want, text := range map[string]string{
		"it is empty":               " \n",
		"neither spans":             "hello\n",
		"it is not text":            "\x1f\x8b\x08\x00",
		"nor Linux's":               "{" + strings.Repeat("x", 2*maxLine),
		"line 1: it is JSON but":    `{"calls":1}` + "\n",
		"line 2: it is not a span":  "\n{oops}\n",
		"it ends before it starts":  span("wc_send", 1, 0, 1, 2020, 2, 1, ""),
		"the span's times are miss": `{"SpanContext":{"SpanID":"0000000000000001"}}`,
	} {
		if _, err := Read(t.Context(), strings.NewReader(text), 1000); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestWhatCanBeReadIs(t *testing.T) {
	lines := slices.Collect(strings.Lines(clientTrace))
	array := "[" + strings.Join(lines, ",") + "]"
	indent := func(text string) string {
		var b bytes.Buffer
		if err := json.Indent(&b, []byte(text), "", "  "); err != nil {
			t.Fatal(err)
		}
		return b.String()
	}
	var pretty string
	for _, line := range lines {
		pretty += indent(line)
	}
	for name, tc := range map[string]struct {
		text    string
		damaged int
	}{
		"cut last line":          {clientTrace + clientTrace[:40], 1},
		"cut first line":         {lines[0][25:] + clientTrace, 1},
		"cut in a string":        {lines[0] + lines[0][:12] + "\n" + strings.Join(lines[1:], ""), 1},
		"cut after a comma":      {lines[0] + lines[0][:21] + "\n" + strings.Join(lines[1:], ""), 1},
		"other text":             {"hello\n" + clientTrace + "{oops\nrdma_\n", 2},
		"leading zeros":          {strings.Repeat("\x00", 2*maxLine) + clientTrace, 1},
		"pretty":                 {pretty, 0},
		"pretty, with one cut":   {pretty[:80] + "\n" + pretty, 1},
		"array":                  {array, 0},
		"array on one long line": {strings.Replace(strings.ReplaceAll(array, "\n", ""), "},{\"Name", "},"+strings.Repeat(" ", maxLine-400)+"{\"Name", 1), 0},
		"pretty array":           {indent(array), 0},
	} {
		f := read(t, tc.text)
		if f.Completions != 3 || len(f.Ends) != 1 || len(f.Ends[0].Spans) != 2 || f.Damaged != tc.damaged || len(f.Warnings) != min(tc.damaged, 1) {
			t.Errorf("%s: %+v", name, f)
		}
	}
}

// The file was written by the first release, and must open whole for good.
func TestFileOfTheFirstRelease(t *testing.T) {
	text, err := os.ReadFile("testdata/release-1.json")
	if err != nil {
		t.Fatal(err)
	}
	f := read(t, string(text))
	calls := Join(f.Ends)
	if len(calls) != 1 || calls[0].Method() != "test/ECHO" || len(calls[0].Client.Spans) != 6 || len(calls[0].Server.Spans) != 4 || f.Damaged != 0 {
		t.Errorf("%+v", f)
	}
}

func TestFailedConnectionIsNamed(t *testing.T) {
	line := span("rpcrdma.connection", 2, 0, 1, 2020, 0, 1, `{"network.peer.address":"::1"},{"network.peer.port":7}`)
	f := read(t, line+strings.Replace(line, "{", `{"Status":{"Code":"Error","Description":"why"},`, 1))
	if !slices.Equal(f.Lost, []string{"[::1]:7: why"}) {
		t.Errorf("got %q", f.Lost)
	}
}

func TestHungCallInLinux(t *testing.T) {
	const text = `
 dd-1 [000] ..... 1.000000: xprtrdma_marshal: task:01@01 xid=0x1 hdr=28 xdr=84/0/0 pullup/inline
 kw-2 [000] ..... 100.000000: xprtrdma_reply: task:01@01 xid=0x1 credits=64
 dd-1 [000] ..... 101.000000: xprtrdma_marshal: task:02@01 xid=0x2 hdr=28 xdr=84/0/0 pullup/inline
 dd-1 [000] ..... 101.000100: xprtrdma_post_send: task:02@01 cq.id=1 cid=17 (2 SGEs)
 dd-1 [000] ..... 160.999000: xprtrdma_marshal: task:03@01 xid=0x3 hdr=28 xdr=84/0/0 pullup/inline
 kw-2 [000] ..... 161.000000: xprtrdma_wc_receive: cq.id=2 cid=1 status=WR_FLUSH_ERR (5/0x0) received=0
`
	calls := Slowest(Join(read(t, text).Ends), 9)
	var got []string
	for _, c := range calls {
		got = append(got, fmt.Sprint(c.Client.XID, " ", c.Client.Duration, " ", c.Client.WaitingFor))
	}
	if want := []string{"2 1m0s reply", "1 1m39s ", "3 1ms reply"}; !slices.Equal(got, want) || len(BestKnown(calls)) != 1 {
		t.Errorf("got %q, want %q", got, want)
	}
}

// endless repeats a text for ever.
type endless string

func (e endless) Read(p []byte) (int, error) { return copy(p, e), nil }

func TestReadingIsBounded(t *testing.T) {
	f, err := Read(t.Context(), endless(clientTrace), 50)
	if err != nil || f.Completions != 30 || !strings.Contains(fmt.Sprint(f.Warnings), "first 50 spans") {
		t.Errorf("%+v, %v", f, err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := Read(ctx, endless("no event\n"), 50); !errors.Is(err, context.Canceled) {
		t.Error(err)
	}
}

// FuzzRead checks that the parts of any call are its duration, split.
func FuzzRead(f *testing.F) {
	linux, err := os.ReadFile("testdata/linux-6.12.txt")
	if err != nil {
		f.Fatal(err)
	}
	f.Add(string(linux))
	f.Add(clientTrace + strings.ReplaceAll(serverTrace(2020), `"0000000000000001"`, `"0000000000000003"`))
	f.Fuzz(func(t *testing.T, text string) {
		file, err := Read(t.Context(), strings.NewReader(text), 1000)
		if err != nil {
			return
		}
		for _, c := range Join(file.Ends) {
			b, sum := c.Breakdown(), time.Duration(0)
			for _, p := range c.Parts() {
				sum += b[p]
			}
			if sum != c.Main().Duration || slices.Min(b[:]) < 0 {
				t.Errorf("%v is split into %v", c.Main().Duration, b)
			}
		}
	})
}
