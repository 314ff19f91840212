package drc_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/drc"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A call is a request in parts that a test can vary.
type call struct {
	rpcmsg.Call
	from    string
	data    string
	chunked bool
}

func newCall(xid uint32) call {
	return call{
		Call: rpcmsg.Call{
			XID: xid, Method: rpcmsg.Method{Program: 100003, Version: 3, Procedure: 7},
			Cred: rpcmsg.Auth{Flavor: rpcmsg.AuthSys, Body: []byte("timeuser")},
		},
		from: "192.0.2.1:700", data: "hello",
	}
}

func (c call) to(ctx context.Context, h xprt.Handler) *xprt.Response {
	req := &xprt.Request{RemoteAddr: netip.MustParseAddrPort(c.from)}
	req.Msg = binary.BigEndian.AppendUint32(c.Append(nil), uint32(len(c.data)))
	if c.chunked {
		req.Payloads = []xprt.Payload{{Position: len(req.Msg), Data: []byte(c.data)}}
	} else {
		req.Msg = slices.Concat(req.Msg, []byte(c.data), rpcmsg.Padding(len(c.data)))
	}
	req.Msg = append(req.Msg, "tail"...)
	resp := new(xprt.Response)
	h.ServeRPC(ctx, req, resp)
	return resp
}

// A counter answers with how often it has run.
type counter struct {
	runs   atomic.Uint32
	before func(ctx context.Context, run uint32) (stat uint32)
}

func (c *counter) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	run, stat := c.runs.Add(1), uint32(rpcmsg.Success)
	if c.before != nil {
		stat = c.before(ctx, run)
	}
	resp.Msg = binary.BigEndian.AppendUint32(rpcmsg.AppendAccepted(nil, binary.BigEndian.Uint32(req.Msg), stat), run)
	resp.Payloads = []xprt.Payload{{Position: len(resp.Msg), Data: []byte("result")}}
}

func runOf(resp *xprt.Response) uint32 { return binary.BigEndian.Uint32(resp.Msg[len(resp.Msg)-4:]) }

func TestWhatIsADuplicate(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*call)
		same   bool
	}{
		"nothing":          {func(*call) {}, true},
		"the port":         {func(c *call) { c.from = "192.0.2.1:701" }, true},
		"a mapped address": {func(c *call) { c.from = "[::ffff:192.0.2.1]:700" }, true},
		"the stamp":        {func(c *call) { c.Cred.Body = []byte("TIMEuser") }, true},
		"a chunk":          {func(c *call) { c.chunked = true }, true},
		"the host":         {func(c *call) { c.from = "192.0.2.2:700" }, false},
		"the XID":          {func(c *call) { c.XID++ }, false},
		"the procedure":    {func(c *call) { c.Procedure++ }, false},
		"the version":      {func(c *call) { c.Version++ }, false},
		"the user":         {func(c *call) { c.Cred.Body = []byte("timeroot") }, false},
		"the data":         {func(c *call) { c.data = "hellO" }, false},
		"a chunk's data":   {func(c *call) { c.data, c.chunked = "hellO", true }, false},
	} {
		cache, second := drc.New(new(counter), nil), newCall(1)
		c.change(&second)
		want := newCall(1).to(t.Context(), cache)
		if got := second.to(t.Context(), cache); reflect.DeepEqual(got, want) != c.same {
			t.Errorf("after a change of %s the reply is that of run %d", name, runOf(got))
		}
	}
}

// Two programs on one host can choose the same XID, and write blocks that start alike.
func TestCallsThatDifferOnlyAtTheEndBothRun(t *testing.T) {
	for _, chunked := range []bool{false, true} {
		var server counter
		cache := drc.New(&server, nil)
		for i, end := range []string{"a", "b", "b"} {
			c := newCall(1)
			c.data, c.chunked = strings.Repeat("x", 1<<20)+end, chunked
			if run, want := runOf(c.to(t.Context(), cache)), uint32(min(i+1, 2)); run != want {
				t.Errorf("call %d got the reply of run %d, want %d", i, run, want)
			}
		}
	}
}

func TestWhatIsNotKept(t *testing.T) {
	null, gss := newCall(1), newCall(1)
	null.Procedure, gss.Cred.Flavor = 0, rpcmsg.AuthGSS
	for name, c := range map[string]struct {
		call call
		cfg  drc.Config
		stat uint32
	}{
		"NULL":       {call: null},
		"RPCSEC_GSS": {call: gss},
		"filtered":   {call: newCall(1), cfg: drc.Config{Filter: func(*xprt.Request) bool { return false }}},
		"long":       {call: newCall(1), cfg: drc.Config{MaxReply: 33}},
		"SYSTEM_ERR": {call: newCall(1), stat: rpcmsg.SystemErr},
	} {
		cache := drc.New(&counter{before: func(context.Context, uint32) uint32 { return c.stat }}, &c.cfg)
		c.call.to(t.Context(), cache)
		if run := runOf(c.call.to(t.Context(), cache)); run != 2 || cache.Stats().Entries != 0 {
			t.Errorf("%s: the reply is that of run %d; %+v", name, run, cache.Stats())
		}
	}
}

func TestRepliesAreCopies(t *testing.T) {
	cache := drc.New(new(counter), nil)
	for range 3 {
		resp := newCall(1).to(t.Context(), cache)
		if runOf(resp) != 1 || !bytes.Equal(resp.Payloads[0].Data, []byte("result")) {
			t.Fatalf("got %+v", resp)
		}
		clear(resp.Msg)
		clear(resp.Payloads[0].Data)
	}
}

func TestBounds(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		cache := drc.New(new(counter), &drc.Config{MaxBytes: 10000, MaxAge: time.Minute})
		for xid := range uint32(1000) {
			newCall(xid).to(t.Context(), cache)
		}
		if s := cache.Stats(); s.Bytes > 10000 || s.Entries < 20 || s.Entries > 30 {
			t.Errorf("%+v", s)
		}
		if newest, oldest := runOf(newCall(999).to(t.Context(), cache)), runOf(newCall(0).to(t.Context(), cache)); newest != 1000 || oldest != 1001 {
			t.Errorf("the newest call got run %d, and the oldest %d", newest, oldest)
		}
		time.Sleep(time.Minute)
		if run := runOf(newCall(999).to(t.Context(), cache)); run != 1002 || cache.Stats().Entries != 1 {
			t.Errorf("after MaxAge: run %d, %+v", run, cache.Stats())
		}
	})
}

func TestDuplicatesWaitForTheOriginal(t *testing.T) {
	for name, c := range map[string]struct {
		takes time.Duration // the first run
		panic bool
		want  uint32
	}{
		"that outlives its connection": {takes: 59 * time.Second, want: 1},
		"that lingers too long":        {takes: time.Hour, want: 2},
		"that panics":                  {takes: time.Second, panic: true, want: 2},
	} {
		bubble.Test(t, func(t *testing.T) {
			h := &counter{before: func(ctx context.Context, run uint32) uint32 {
				if run > 1 {
					return rpcmsg.Success
				}
				select {
				case <-ctx.Done():
					return rpcmsg.SystemErr
				case <-time.After(c.takes):
				}
				if c.panic {
					panic("handler")
				}
				return rpcmsg.Success
			}}
			cache := drc.New(h, &drc.Config{Linger: time.Minute})
			conn, lose := context.WithCancel(t.Context())
			var calls sync.WaitGroup
			calls.Go(func() {
				defer func() { _ = recover() }()
				newCall(1).to(conn, cache)
			})
			synctest.Wait()
			lose()
			if resp := newCall(1).to(conn, cache); !bytes.Equal(resp.Msg, rpcmsg.AppendAccepted(nil, 1, rpcmsg.SystemErr)) {
				t.Errorf("%s: a duplicate with no connection got %x", name, resp.Msg)
			}
			for range 4 {
				calls.Go(func() {
					if run := runOf(newCall(1).to(t.Context(), cache)); run != c.want {
						t.Errorf("%s: a duplicate got run %d, want %d", name, run, c.want)
					}
				})
			}
			calls.Wait()
		})
	}
}
