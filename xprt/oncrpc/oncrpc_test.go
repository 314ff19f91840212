package oncrpc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const program = 0x20000001

func proc(number uint32) Procedure { return Procedure{Program: program, Version: 2, Number: number} }

func echo[T any](_ context.Context, _ *Request, args, result *T) error {
	*result = *args
	return nil
}

func connect(t *testing.T, mux *Mux, cfg *xprt.Config) *xprt.Client {
	t.Helper()
	p := memlink.New()
	l, err := xprt.Listen(t.Context(), p, "server:0")
	if err != nil {
		t.Fatal(err)
	}
	server, done := &xprt.Server{Handler: mux}, make(chan struct{})
	go func() { _ = server.Serve(l); close(done) }()
	t.Cleanup(func() { server.Close(); <-done })
	c, err := xprt.Dial(t.Context(), p, l.Info().LocalAddr.String(), cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { c.Close() })
	return c
}

// A canned is a transport that gives one reply, from its type on, to any call.
type canned []byte

func (canned) NextXID() uint32 { return 1 }

func (c canned) RoundTrip(_ context.Context, call *xprt.Call) (*xprt.Reply, error) {
	return &xprt.Reply{Msg: slices.Concat(call.Msg[:4], c)}, nil
}

func TestTypedCall(t *testing.T) {
	var mux Mux
	Handle(&mux, proc(1), echo[everything])
	c := NewClient(connect(t, &mux, nil), program, 2, nil)
	got := everything{Maybe: new(uint32(1)), Choices: make([]choice, 9)} // none of which may survive
	if err := c.Call(t.Context(), 1, sample, &got); err != nil || !reflect.DeepEqual(got, sample) {
		t.Errorf("got %+v, %v", got, err)
	}
	if err := c.Call(t.Context(), 1, &got, &got); err != nil || !reflect.DeepEqual(got, sample) {
		t.Errorf("with one value as argument and result: %+v, %v", got, err)
	}
	if err := c.Call(t.Context(), 0, nil, nil); err != nil {
		t.Errorf("NULL: %v", err)
	}
}

func TestPayloads(t *testing.T) {
	type message struct {
		Head uint32
		Data Payload
		Tail uint32
	}
	var mux Mux
	Handle(&mux, proc(1), func(ctx context.Context, req *Request, args, result *message) error {
		if chunks := req.Raw.Payloads; len(chunks) > 0 && &chunks[0].Data[0] != &args.Data[0] {
			t.Error("the handler's payload is a copy")
		}
		return echo(ctx, req, args, result)
	})
	Handle(&mux, proc(2), echo[string])
	conn := connect(t, &mux, nil)
	c := NewClient(conn, program, 2, nil)
	for _, size := range []int{0, 6, 400, 1025, 4001, 60001} {
		for _, sinks := range [][][]byte{nil, {make([]byte, size+1)}, {make([]byte, 64<<10)}} {
			args, got := message{1, bytes.Repeat([]byte("abcdefg"), size)[:size], 2}, message{}
			err := c.Do(t.Context(), &Call{Procedure: 1, Args: args, Result: &got, Sinks: sinks})
			if err != nil || got.Head != 1 || got.Tail != 2 || !bytes.Equal(got.Data, args.Data) {
				t.Fatalf("%d bytes and %d sinks: %d came back, and tail %d: %v", size, len(sinks), len(got.Data), got.Tail, err)
			}
			if size > 0 && sinks != nil && &got.Data[0] != &sinks[0][0] {
				t.Errorf("%d bytes: the result is not in its sink", size)
			}
		}
	}
	if s := conn.Stats(); s.ReadChunks == 0 || s.WriteChunks == 0 || s.LongCalls > 0 {
		t.Errorf("the payloads were not placed directly: %+v", s)
	}

	// A client may place what the handler's type does not ask to have placed.
	text, got := strings.Repeat("s", 5001), ""
	if err := c.Call(t.Context(), 2, Payload(text), &got); err != nil || got != text {
		t.Errorf("a string in a Read chunk: %d bytes, %v", len(got), err)
	}
}

func TestReplyBound(t *testing.T) {
	var mux Mux
	Handle(&mux, proc(1), echo[[]byte])
	Handle(&mux, proc(2), echo[[20]uint32])
	Handle(&mux, proc(3), echo[[100_000]byte])
	conn := connect(t, &mux, nil)
	c := NewClient(conn, program, 2, nil)
	if err := c.Call(t.Context(), 2, [20]uint32{}, new([20]uint32)); err != nil || conn.Stats().ReplyChunks != 0 {
		t.Errorf("a small result of fixed size took %d Reply chunks: %v", conn.Stats().ReplyChunks, err)
	}
	if err := c.Call(t.Context(), 3, new([100_000]byte), new([100_000]byte)); err != nil {
		t.Errorf("a large result of fixed size: %v", err)
	}
	for _, tc := range []struct {
		size, config, call int
		want               error
	}{{64<<10 - 4, 0, 0, nil}, {70_000, 0, 0, xprt.ErrChunk}, {70_000, 70_004, 0, nil}, {70_000, 1, 70_004, nil}, {1, -1, 0, xprt.ErrInvalidCall}} {
		c := NewClient(conn, program, 2, &Config{MaxResult: tc.config})
		if err := c.Do(t.Context(), &Call{Procedure: 1, Args: make([]byte, tc.size), Result: new([]byte), MaxResult: tc.call}); !errors.Is(err, tc.want) {
			t.Errorf("%+v: %v", tc, err)
		} else if tc.want == xprt.ErrChunk && !strings.Contains(err.Error(), "65536 bytes (MaxResult)") {
			t.Errorf("the error does not name the setting: %v", err)
		}
	}
}

func TestRefusals(t *testing.T) {
	private := errors.New("the disk is on fire")
	reported := make(chan error, 10)
	mux := Mux{OnError: func(_ *Request, err error) { reported <- err }}
	returned := []error{fmt.Errorf("wrapped: %w", AuthTooWeak), ErrGarbageArgs, private}
	Handle(&mux, proc(1), func(_ context.Context, _ *Request, which *uint32, result *Payload) error {
		*result = Payload("must not be sent")
		return returned[*which]
	})
	Handle(&mux, proc(2), func(context.Context, *Request, *struct{}, **uint32) error { return nil })
	Handle(&mux, Procedure{Program: program, Version: 4, Number: 1}, echo[uint32])
	conn := connect(t, &mux, nil)
	for _, tc := range []struct {
		program, version, procedure uint32
		args                        any
		want                        error
		report                      string
	}{
		{program + 1, 2, 0, nil, ErrProgUnavail, ""},
		{program, 1, 0, nil, VersionError{Low: 2, High: 4}, ""},
		{program, 3, 1, nil, VersionError{Low: 2, High: 4}, ""},
		{program, 2, 9, nil, ErrProcUnavail, ""},
		{program, 2, 1, nil, ErrGarbageArgs, "ends too soon"},
		{program, 2, 1, 0, AuthTooWeak, ""},
		{program, 2, 1, 1, ErrGarbageArgs, ""},
		{program, 2, 1, 2, ErrSystem, private.Error()},
		{program, 2, 2, nil, ErrSystem, "nil and not optional"},
	} {
		result := Payload("stale")
		if err := NewClient(conn, tc.program, tc.version, nil).Call(t.Context(), tc.procedure, tc.args, &result); err != tc.want || result != nil {
			t.Errorf("%+v: %q, %v", tc, result, err)
		}
		report := ""
		if len(reported) > 0 {
			report = (<-reported).Error()
		}
		if (report == "") != (tc.report == "") || !strings.Contains(report, tc.report) {
			t.Errorf("%+v: reported %q", tc, report)
		}
	}
}

func TestRepliesFromOtherServers(t *testing.T) {
	for _, tc := range []struct {
		reply []byte
		want  error
	}{
		{words(1, 1, 1, 5, 7, 7), AuthTooWeak}, // and then what would decode as a result
		{words(1, 1, 0, 3, 4, 7, 7), VersionError{RPC: true, Low: 3, High: 4}},
		{words(1, 0, 0, 0, 2), VersionError{}},
		{words(1, 0, 0, 0, 6, 7, 7), xprt.ErrBadReply},
		{words(1, 0, 0, 0, 0, 7), xprt.ErrBadReply},
		{words(1, 0, 0), xprt.ErrMayHaveRun},
		{words(1, 0, 0, 0, rpcmsg.SystemErr), xprt.ErrMayHaveRun},
	} {
		result := [2]uint32{1, 1}
		if err := NewClient(canned(tc.reply), program, 1, nil).Call(t.Context(), 1, nil, &result); !errors.Is(err, tc.want) || result != [2]uint32{} {
			t.Errorf("%x: %v, %v", tc.reply, result, err)
		}
	}
	var result uint32
	if err := NewClient(canned(words(1, 0, rpcmsg.AuthShort, 5, 0, 0, 0, 7)), program, 1, nil).Call(t.Context(), 1, nil, &result); err != nil || result != 7 {
		t.Errorf("after a verifier: %d, %v", result, err)
	}
	if err := NewClient(canned{}, program, 1, nil).Call(t.Context(), 1, nil, result); !errors.Is(err, xprt.ErrInvalidCall) {
		t.Errorf("a result that is not a pointer: %v", err)
	}
}

func TestCredential(t *testing.T) {
	var mux Mux
	Handle(&mux, proc(1), func(_ context.Context, req *Request, _ *struct{}, result *struct {
		Cred *AuthSys `xdr:"optional"`
	}) error {
		result.Cred = req.Cred
		return nil
	})
	conn := connect(t, &mux, nil)
	for _, cred := range []*AuthSys{{1, "host1", 1000, 100, []uint32{4, 24}}, nil, {}} {
		var got struct {
			Cred *AuthSys `xdr:"optional"`
		}
		if err := NewClient(conn, program, 2, &Config{Cred: cred}).Call(t.Context(), 1, nil, &got); err != nil || !reflect.DeepEqual(got.Cred, cred) {
			t.Errorf("sent %+v, and the handler saw %+v: %v", cred, got.Cred, err)
		}
	}
	for _, cred := range []*AuthSys{{GIDs: make([]uint32, 17)}, {Machine: strings.Repeat("m", 256)}} {
		if err := NewClient(conn, program, 2, &Config{Cred: cred}).Call(t.Context(), 1, nil, nil); !errors.Is(err, xprt.ErrInvalidCall) {
			t.Errorf("too large a credential: %v", err)
		}
	}
}

var badHeaders = map[string]struct{ call, reply []byte }{
	"RPC version 3":   {words(7, 0, 3, program, 2, 0, 0, 0, 0, 0), words(7, 1, 1, 0, 2, 2)},
	"cut off":         {words(7, 0, 2, program), words(7, 1, 0, 0, 0, 4)},
	"RPCSEC_GSS":      {words(7, 0, 2, program, 2, 0, 6, 0, 0, 0), words(7, 1, 1, 1, 2)},
	"long credential": {words(7, 0, 2, program, 2, 0, 1, 404), words(7, 1, 1, 1, 1)},
	"long verifier":   {words(7, 0, 2, program, 2, 0, 0, 0, 0, 404), words(7, 1, 1, 1, 3)},
	"empty AUTH_SYS":  {words(7, 0, 2, program, 2, 0, 1, 0, 0, 0), words(7, 1, 1, 1, 1)},
	"missing groups":  {words(7, 0, 2, program, 2, 0, 1, 20, 0, 0, 0, 0, 1, 0, 0), words(7, 1, 1, 1, 1)},
	"huge name":       {words(7, 0, 2, program, 2, 0, 1, 20, 0, 1<<32-1, 0, 0, 0, 0, 0), words(7, 1, 1, 1, 1)},
	"AUTH_SYS":        {words(7, 0, 2, program, 2, 0, 1, 20, 0, 0, 0, 0, 0, 0, 0), words(7, 1, 0, 0, 0, 0)},
}

func TestHeaders(t *testing.T) {
	var mux Mux
	Handle(&mux, proc(1), echo[uint32])
	for name, tc := range badHeaders {
		var resp xprt.Response
		if mux.ServeRPC(t.Context(), &xprt.Request{Msg: tc.call}, &resp); !bytes.Equal(resp.Msg, tc.reply) {
			t.Errorf("%s: reply %x, want %x", name, resp.Msg, tc.reply)
		}
	}
}

func FuzzMux(f *testing.F) {
	for _, tc := range badHeaders {
		f.Add(tc.call)
	}
	f.Add(append(words(7, 0, 2, program, 2, 1, 0, 0, 0, 0), marshal(f, sample)...))
	var mux Mux
	Handle(&mux, proc(1), echo[everything])
	f.Fuzz(func(t *testing.T, call []byte) {
		var resp xprt.Response
		var header rpcmsg.Reply
		mux.ServeRPC(t.Context(), &xprt.Request{Msg: call}, &resp)
		if _, err := header.Parse(resp.Msg); err != nil || len(call) >= 4 && !bytes.Equal(call[:4], resp.Msg[:4]) {
			t.Fatalf("reply %x: %v", resp.Msg, err)
		}
	})
}

func TestRawDispatchDoesNotAllocate(t *testing.T) {
	var mux Mux
	mux.HandleRaw(proc(1), func(_ context.Context, req *Request) error {
		req.Response.Msg = append(req.Response.Msg, req.Raw.Msg[req.ArgsOffset:]...)
		return nil
	})
	var calls []*xprt.Request
	for _, cred := range []*AuthSys{nil, {Machine: "one"}, {Machine: strings.Repeat("two", 20), GIDs: []uint32{1, 2}}} {
		var auth rpcmsg.Auth
		if cred != nil {
			auth.Flavor = rpcmsg.AuthSys
			auth.Body, _ = cred.MarshalBinary()
		}
		header := rpcmsg.Call{Method: rpcmsg.Method{Program: program, Version: 2, Procedure: 1}, Cred: auth}
		calls = append(calls, &xprt.Request{Msg: append(header.Append(nil), "args"...)})
	}
	var resp xprt.Response
	for _, call := range calls {
		allocs := testing.AllocsPerRun(200, func() {
			resp.Msg = resp.Msg[:0]
			mux.ServeRPC(context.Background(), call, &resp)
		})
		if allocs != 0 && !race.Enabled || string(resp.Msg[rpcmsg.MinReplyLen:]) != "args" {
			t.Errorf("%v allocations for the reply %x", allocs, resp.Msg)
		}
	}
}

func TestRegistration(t *testing.T) {
	var mux Mux
	Handle(&mux, Procedure{Program: program, Version: 2, Number: 1, Inline: true}, echo[uint32])
	Handle(&mux, proc(2), echo[uint32])
	if !mux.Inline(program, 2, 0) || !mux.Inline(program, 2, 1) || mux.Inline(program, 2, 2) || mux.Inline(program, 2, 3) {
		t.Error("only NULL and procedure 1 are inline")
	}
	Handle(&mux, proc(0), echo[struct{}])
	Handle(&mux, proc(3), echo[uint32])
	if mux.Inline(program, 2, 0) {
		t.Error("a handler for NULL did not replace the Mux's own")
	}
	for name, register := range map[string]func(){
		"twice": func() { Handle(&mux, proc(2), echo[uint32]) },
		"a map": func() { Handle(&mux, proc(9), echo[map[int]int]) },
		"nil":   func() { mux.HandleRaw(proc(9), nil) },
	} {
		func() {
			defer func() {
				if recover() == nil {
					t.Errorf("%s: no panic", name)
				}
			}()
			register()
		}()
	}
}

func TestTimeout(t *testing.T) {
	var mux Mux
	mux.HandleRaw(proc(1), func(ctx context.Context, _ *Request) error { <-ctx.Done(); return ctx.Err() })
	c := NewClient(connect(t, &mux, nil), program, 2, &Config{Timeout: 10 * time.Millisecond})
	if err := c.Call(t.Context(), 1, nil, nil); !errors.Is(err, context.DeadlineExceeded) {
		t.Error(err)
	}
}

func TestBackchannel(t *testing.T) {
	var front, back Mux
	Handle(&back, proc(2), echo[string])
	Handle(&front, proc(1), func(ctx context.Context, req *Request, args, result *string) error {
		return NewClient(req.Raw.Conn, program, 2, nil).Call(ctx, 2, *args+" and back", result)
	})
	var got string
	c := NewClient(connect(t, &front, &xprt.Config{Backchannel: &back}), program, 2, nil)
	if err := c.Call(t.Context(), 1, "there", &got); err != nil || got != "there and back" {
		t.Errorf("%q, %v", got, err)
	}
}
