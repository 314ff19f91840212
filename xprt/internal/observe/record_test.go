package observe

import (
	"context"
	"encoding/binary"
	"reflect"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
)

func now() trace.Time { return trace.Time(flight.Now()) }

func words(b []byte, ws ...uint32) []byte {
	for _, w := range ws {
		b = binary.BigEndian.AppendUint32(b, w)
	}
	return b
}

func callOf(program, version, procedure uint32, cred rpcmsg.Auth) []byte {
	return (&rpcmsg.Call{Method: rpcmsg.Method{Program: program, Version: version, Procedure: procedure}, Cred: cred}).Append(nil)
}

func replyOf(results ...uint32) []byte {
	return words(rpcmsg.AppendAccepted(nil, 0, rpcmsg.Success), results...)
}

// roundTrip makes a call on c that takes that long.
func roundTrip(ctx context.Context, c *Conn, call, reply []byte, d time.Duration) {
	r := c.o.Call(ctx, call, len(call))
	r.Sending(c, 0)
	time.Sleep(d)
	r.Replied(reply, len(reply))
	r.End(nil)
}

func TestReplyDecidesWhatIsAnError(t *testing.T) {
	gss := func(service uint32) []byte {
		return callOf(100003, 4, 1, rpcmsg.Auth{Flavor: rpcmsg.AuthGSS, Body: words(nil, 1, 0, 7, service, 0)})
	}
	signed := (&rpcmsg.Reply{Verf: rpcmsg.Auth{Flavor: rpcmsg.AuthGSS, Body: []byte("a checksum")}}).Append(nil)
	signed = signed[:len(signed):len(signed)]
	write, compound := callOf(100003, 3, 7, rpcmsg.Auth{}), callOf(100003, 4, 1, rpcmsg.Auth{})
	for name, tc := range map[string]struct {
		call, reply       []byte
		status, errorType string
	}{
		"OK":              {write, replyOf(0), "NFS3_OK", ""},
		"NOENT":           {compound, replyOf(2), "NFS4ERR_NOENT", ""},
		"NOSPC":           {write, replyOf(28), "NFS3ERR_NOSPC", "NFS3ERR_NOSPC"},
		"IO":              {compound, replyOf(5), "NFS4ERR_IO", "NFS4ERR_IO"},
		"STALE":           {write, replyOf(70), "NFS3ERR_STALE", "NFS3ERR_STALE"},
		"unknown":         {write, replyOf(1<<32 - 1), "_OTHER", "_OTHER"},
		"no results":      {write, replyOf(), "", ""},
		"NULL":            {callOf(100003, 3, 0, rpcmsg.Auth{}), replyOf(28), "", ""},
		"another program": {callOf(7, 3, 7, rpcmsg.Auth{}), replyOf(28), "", ""},
		"PROG_MISMATCH":   {write, words(rpcmsg.AppendAccepted(nil, 0, rpcmsg.ProgMismatch), 4, 4), "", "PROG_MISMATCH"},
		"krb5":            {gss(1), words(signed, 28), "NFS4ERR_NOSPC", "NFS4ERR_NOSPC"},
		"krb5i":           {gss(2), words(signed, 8, 7, 28), "NFS4ERR_NOSPC", "NFS4ERR_NOSPC"},
		"krb5p":           {gss(3), words(signed, 28, 28, 28), "", ""},
	} {
		recorder := trace.NewRecorder(&trace.RecorderConfig{Slow: time.Hour, Size: 1})
		roundTrip(t.Context(), open(t, Settings{Recorder: recorder}, Client), tc.call, tc.reply, 0)
		c := recorder.Snapshot()[0].Call
		if c.NFSStatus != tc.status || c.ErrorType != tc.errorType || (c.Kept == trace.Failed) != (tc.errorType != "") {
			t.Errorf("%s: got %+v", name, c)
		}
	}
}

// The entry has room for two requests, and the rest must come back around them.
func TestEntryGivesBackEveryRequestInOrder(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		recorder := trace.NewRecorder(nil)
		first := open(t, Settings{Recorder: recorder}, Client)
		second := first.o.Open(queuePair{nil, 3, 4}, first.lock, new(Counters))
		call := callOf(7, 1, 1, rpcmsg.Auth{})
		r := first.o.Call(t.Context(), call, len(call))
		var want []trace.Completion
		post := func(c *Conn, req trace.Completion) {
			req.CID = verbs.CID{Queue: c.plain.sendCQ, Completion: uint32(len(want))}
			c.Posted(r.Hold(), &req, &verbs.SendWR{CID: req.CID})
			req.Silent, req.Posted = true, now()
			want = append(want, req)
		}
		for _, c := range []*Conn{first, second} {
			time.Sleep(time.Millisecond)
			r.Sending(c, trace.ReadChunk)
			post(c, trace.Completion{Kind: trace.FastReg, RKey: 9, Bytes: 4096})
			post(c, trace.Completion{Kind: trace.Send, Bytes: 100})
		}
		sent := now()
		time.Sleep(time.Millisecond)
		wc := &verbs.WC{Op: verbs.OpRecv, CID: verbs.CID{Queue: 4, Completion: 77}, Len: 52, Flags: verbs.WithInv, InvalidatedKey: 9}
		second.Completion(r, &trace.Completion{Kind: trace.Receive}, wc)
		want = append(want, trace.Completion{Kind: trace.Receive, CID: wc.CID, Bytes: 52, Invalidated: 9, Posted: sent, Completed: now()})
		post(second, trace.Completion{Kind: trace.LocalInv, RKey: 9})
		inFlight := recorder.InFlight()
		r.End(nil)
		for _, got := range [][]trace.Record{inFlight, recorder.Snapshot()} {
			if len(got) != 1 || !reflect.DeepEqual(got[0].Completions, want) || got[0].Call.Resends != 1 {
				t.Errorf("got %+v, want %+v", got, want)
			}
		}
	})
}

func TestKeptCallHasOnlyRecentLosses(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		recorder := trace.NewRecorder(nil)
		c := open(t, Settings{Recorder: recorder}, Client)
		var retransmits atomic.Uint64
		c.path.counted = func() (trace.Network, bool) {
			return trace.Network{Retransmits: retransmits.Load(), RoundTrip: time.Millisecond}, true
		}
		call := callOf(7, 1, 1, rpcmsg.Auth{})
		retransmits.Store(100)
		for range 200 {
			roundTrip(t.Context(), c, call, replyOf(), 100*time.Millisecond)
		}
		time.AfterFunc(time.Second, func() { retransmits.Add(7) })
		roundTrip(t.Context(), c, call, replyOf(), time.Minute)
		records := recorder.Snapshot()
		if got := records[200].Call; got.Kept != trace.Slow || got.Network != (trace.Network{Retransmits: 7, RoundTrip: time.Millisecond}) {
			t.Errorf("got %+v", got)
		}
		c.Close(nil)
		if n, _ := c.o.Network(); n != 107 {
			t.Errorf("%d retransmits in all", n)
		}
	})
}

func TestPeerCannotMakeSeries(t *testing.T) {
	d := new(Durations)
	c := open(t, Settings{Durations: d}, Server)
	for i := range uint32(3 * maxMethods) {
		call := callOf(i, 1, 1, rpcmsg.Auth{})
		r := c.Serve(i, call, len(call), 0, nil)
		r.Replied(replyOf(), 24)
		r.End(nil)
	}
	if n := len(c.o.methods.known); n > maxMethods || len(c.tally.rows) != 1 {
		t.Errorf("%d methods are remembered, and there are %d rows", n, len(c.tally.rows))
	}
	for series, totals := range Histograms(d) {
		if series.method != other || totals.Calls != 3*maxMethods {
			t.Errorf("%+v has %d calls", series, totals.Calls)
		}
	}
}
