package trace_test

import (
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func connFrom(port uint16) *trace.Conn {
	return &trace.Conn{LocalAddr: netip.AddrPortFrom(netip.IPv6Loopback(), port)}
}

// callOf returns a record whose completions all have the call's XID as their ID.
func callOf(conn *trace.Conn, xid uint32, completions int) *trace.Record {
	at := trace.Time(xid + 1)
	c := trace.Completion{CID: verbs.CID{Queue: uint32(conn.LocalAddr.Port()), Completion: xid}, Completed: at}
	return &trace.Record{Conn: conn, Call: &trace.Call{XID: xid, Start: at, End: at}, Completions: slices.Repeat([]trace.Completion{c}, completions)}
}

type ring = flight.Ring[trace.Record, trace.Completion]

// A source is a connection whose calls have only an XID and times.
type source trace.Conn

func (s *source) Record(e *flight.Entry, others []trace.Completion) trace.Record {
	record := trace.Record{Conn: (*trace.Conn)(s), Completions: slices.Clone(others)}
	if e.Method != nil {
		record.Call = &trace.Call{XID: e.XID, Start: trace.Time(e.Start), End: trace.Time(e.End)}
	}
	return record
}

var method flight.Method

func add(r *trace.Recorder, record *trace.Record) {
	c := record.Call
	e := flight.Entry{Method: &method, XID: c.XID, Start: int64(c.Start), End: int64(c.End)}
	(*ring)(r).Add((*flight.Conn)(record.Conn).Lane(), (*source)(record.Conn), &e, record.Completions)
}

func countCompletions(records []trace.Record) (n int) {
	for _, r := range records {
		n += len(r.Completions)
	}
	return n
}

func TestRecorderKeepsTheLatest(t *testing.T) {
	const calls = 100_000
	r, busy, quiet := trace.NewRecorder(nil), connFrom(1), connFrom(2)
	add(r, callOf(quiet, 0, 1))
	for xid := range uint32(calls) {
		add(r, callOf(busy, xid+1, 0))
	}
	got := r.Snapshot()
	if len(got) < 23_000 || len(got) > 26_000 || got[0].Conn != quiet {
		t.Fatalf("%d records, the first of %v", len(got), got[0].Conn)
	}
	for i, record := range got[1:] {
		if want := uint32(calls - len(got) + 2 + i); record.Call.XID != want {
			t.Fatalf("record %d has XID %d, want %d", i, record.Call.XID, want)
		}
	}
	record := callOf(busy, 1, 3)
	if n := testing.AllocsPerRun(1000, func() { add(r, record) }); n != 0 {
		t.Errorf("%v allocations for each record", n)
	}
}

func TestRecorderLosesNothingOfALargeCall(t *testing.T) {
	r, conn := trace.NewRecorder(&trace.RecorderConfig{Size: 1, Slow: -1}), connFrom(1)
	add(r, callOf(conn, 7, 1000))
	if got := r.Snapshot(); got[0].Call.XID != 7 || got[1].Call != nil || countCompletions(got) != 1000 || r.Slow() != time.Second {
		t.Errorf("%d completions in %d records", countCompletions(got), len(got))
	}
}

func TestSnapshotsAreWholeWhileOthersWrite(t *testing.T) {
	r := trace.NewRecorder(&trace.RecorderConfig{Size: 1})
	var writers sync.WaitGroup
	for port := range uint16(20) {
		writers.Go(func() {
			conn := connFrom(port)
			for xid := range uint32(2000) {
				add(r, callOf(conn, xid, int(xid%7)))
			}
		})
	}
	for range 20 {
		for _, record := range r.Snapshot() {
			if want := callOf(record.Conn, record.Call.XID, int(record.Call.XID%7)); !slices.Equal(record.Completions, want.Completions) {
				t.Fatalf("call %d has %v", record.Call.XID, record.Completions)
			}
		}
	}
	writers.Wait()
}

func TestCallsInFlight(t *testing.T) {
	r, conn := trace.NewRecorder(nil), connFrom(1)
	hung, ending := callOf(conn, 1, 1), callOf(conn, 2, 1)
	hung.Call.End, hung.Call.WaitingFor = 0, trace.ForReply
	stop := (*ring)(r).Watch(func() []trace.Record { return []trace.Record{*ending, *hung} })
	if got := r.InFlight(); len(got) != 1 || got[0].Call.XID != 1 || len(r.Snapshot()) != 2 {
		t.Errorf("in flight: %v", got)
	}
	stop()
	if got := r.Snapshot(); len(got) != 0 {
		t.Errorf("after stop: %v", got)
	}
}

func TestWall(t *testing.T) {
	before := time.Now()
	now := trace.Time(flight.Now())
	if d := now.Wall().Sub(before); d < -time.Second || d > time.Minute || (now+5).Wall().Sub(now.Wall()) != 5 || !trace.Time(0).Wall().IsZero() {
		t.Errorf("%v is %v after %v", now, d, before)
	}
}
