//go:build interop

// Package rpcgen_test holds package oncrpc to C from rpcgen and libtirpc, and
// package rpcbind to rpcbind and rpcinfo.
package rpcgen_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os/exec"
	"path/filepath"
	"reflect"
	"testing"

	"github.com/xdrpp/goxdr/xdr"

	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/integration/xdr/kinds"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

func TestMain(m *testing.M) {
	oncrpc.RegisterGoxdr(xdr.XdrType.XdrMarshal)
	lab.Main(m)
}

const seeds = 300

// buildPeer compiles testdata/peer.c with what rpcgen makes of kinds.x.
func buildPeer(t *testing.T) string {
	t.Helper()
	dir, tools := lab.TempDir(t), lab.Unpack(t, "rpcsvc-proto", "libtirpc-dev")
	build := exec.Command("sh", "-ec", `
		cp ../../xdr/kinds/kinds.x testdata/peer.c "$1"
		cd "$1"
		PATH=$2/usr/bin:$PATH
		rpcgen -h -o kinds.h kinds.x; rpcgen -c -o xdr.c kinds.x; rpcgen -l -o client.c kinds.x; rpcgen -m -o server.c kinds.x
		cc -I"$2/usr/include/tirpc" -I/usr/include/tirpc -L"$2/usr/lib/x86_64-linux-gnu" -o peer *.c -l:libtirpc.so.3 -lm`, "sh", dir, string(tools))
	lab.StartCommand(t, build).Success(t)
	return filepath.Join(dir, "peer")
}

func dial(t *testing.T, addr string) *oncrpc.Client {
	t.Helper()
	conn, err := xprt.DialTCP(t.Context(), nil, addr, nil)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return oncrpc.NewClient(conn, kinds.Program, kinds.Version, nil)
}

// encoded is an argument or a result that is left as its bytes.
type encoded struct{ bytes.Buffer }

func (b *encoded) MarshalXDR(e *oncrpc.Encoder) error {
	_, err := e.Write(b.Bytes())
	return err
}

func (b *encoded) UnmarshalXDR(d *oncrpc.Decoder) error {
	_, err := b.ReadFrom(d)
	return err
}

func marshal(t *testing.T, v any) []byte {
	t.Helper()
	msg, err := oncrpc.Marshal(v)
	if err != nil {
		t.Fatal(err)
	}
	return msg
}

// convert gives a value of one set of types in the other.
func convert(from, to any) error {
	msg, err := oncrpc.Marshal(from)
	if err == nil {
		_, err = oncrpc.Unmarshal(msg, to)
	}
	return err
}

// newMux serves kinds.x with one set of types.
func newMux[All, Claim any]() *oncrpc.Mux {
	mux := new(oncrpc.Mux)
	oncrpc.Handle(mux, oncrpc.Procedure{Program: kinds.Program, Version: kinds.Version, Number: kinds.ProcMake},
		func(_ context.Context, _ *oncrpc.Request, seed *uint32, result *All) error {
			return convert(kinds.Make(*seed), result)
		})
	oncrpc.Handle(mux, oncrpc.Procedure{Program: kinds.Program, Version: kinds.Version, Number: kinds.ProcCheck},
		func(_ context.Context, _ *oncrpc.Request, args *Claim, agreed *bool) error {
			var claim kinds.TaggedClaim
			err := convert(args, &claim)
			*agreed = reflect.DeepEqual(claim.Value, kinds.Make(claim.Seed))
			return err
		})
	return mux
}

func serveTCP(t *testing.T, h xprt.Handler) *net.TCPAddr {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := &stream.Server{Handler: h}
	go func() { _ = server.Serve(l) }()
	t.Cleanup(func() { server.Close() })
	return l.Addr().(*net.TCPAddr)
}

func TestAgainstC(t *testing.T) {
	peer := buildPeer(t)
	server := lab.Start(t, peer, "serve")
	server.WaitFor(t, ".")
	var port int
	if _, err := fmt.Sscanf(server.Output(), "port %d.", &port); err != nil {
		t.Fatal(err)
	}
	c := dial(t, fmt.Sprint("127.0.0.1:", port))
	muxes := map[string]*oncrpc.Mux{"tags": newMux[kinds.Tagged, kinds.TaggedClaim](), "goxdr": newMux[kinds.All, kinds.Claim]()}
	callFromC := func(t *testing.T, port int) {
		if out := lab.Run(t, peer, "call", fmt.Sprint(port), fmt.Sprint(seeds)); out != fmt.Sprint(seeds, " values agree") {
			t.Error(out)
		}
	}

	t.Run("Go calls C", func(t *testing.T) { callC(t, c) })
	for name, mux := range muxes {
		t.Run("C calls Go with "+name, func(t *testing.T) { callFromC(t, serveTCP(t, mux).Port) })
		t.Run("broken rules with "+name, func(t *testing.T) { breakRules(t, c, dial(t, serveTCP(t, mux).String())) })
	}
	t.Run("C calls Go through the bridge", func(t *testing.T) {
		l, err := xprt.Listen(t.Context(), iwarp.New(nil), "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		server := &xprt.Server{Handler: muxes["tags"], InlineSize: 8192}
		defer server.Close()
		go func() { _ = server.Serve(l) }()
		const port = 12049 // the lab has a network namespace of its own
		bridge := lab.Start(t, lab.Build(t, "cmd/rpcping"), "bridge", "--provider", "iwarp",
			"--listen", fmt.Sprint("tcp://127.0.0.1:", port), "--to", fmt.Sprint("rdma://", l.Info().LocalAddr))
		bridge.WaitFor(t, "bridging")
		callFromC(t, port)
		if s := server.Stats(); s.LongCalls == 0 || s.ReplyChunks == 0 {
			t.Errorf("nothing moved by chunk: %+v", s)
		}
	})
}

// callC compares the bytes that each language makes of a seed, and has each decode the other's.
func callC(t *testing.T, c *oncrpc.Client) {
	for seed := range uint32(seeds) {
		want := kinds.Make(seed)
		var (
			raw       encoded
			tagged    kinds.Tagged
			generated kinds.All
			agreed    [3]bool
		)
		err := errors.Join(
			c.Call(t.Context(), kinds.ProcMake, seed, &raw),
			c.Call(t.Context(), kinds.ProcMake, seed, &tagged),
			c.Call(t.Context(), kinds.ProcMake, seed, &generated),
			c.Call(t.Context(), kinds.ProcCheck, kinds.TaggedClaim{Seed: seed, Value: want}, &agreed[0]),
			c.Call(t.Context(), kinds.ProcCheck, kinds.Claim{Seed: seed, Value: generated}, &agreed[1]),
			c.Call(t.Context(), kinds.ProcCheck, kinds.TaggedClaim{Seed: seed + 1, Value: want}, &agreed[2]))
		switch {
		case err != nil:
			t.Fatalf("seed %d: %v", seed, err)
		case !bytes.Equal(raw.Bytes(), marshal(t, want)) || !bytes.Equal(raw.Bytes(), marshal(t, &generated)):
			t.Fatalf("seed %d: C's bytes are\n%x, and Go's\n%x", seed, raw.Bytes(), marshal(t, want))
		case !reflect.DeepEqual(tagged, want) || agreed != [3]bool{true, true, false}:
			t.Fatalf("seed %d: decoded %+v, and C says %v", seed, tagged, agreed)
		}
	}
}

// breakRules sends both servers messages that are zeros but for the words that
// reach one rule, with its word first at a legal value and then at another.
func breakRules(t *testing.T, c, goServer *oncrpc.Client) {
	const text = "\x00"
	for name, tc := range map[string]struct {
		reach        func(*kinds.Tagged) // makes the rule's word the last that is not zero
		legal, wrong uint32
		laxC         bool // libtirpc does not check it
	}{
		"opaque":            {func(v *kinds.Tagged) { v.Few = []byte(text) }, 7, 8, false},
		"string":            {func(v *kinds.Tagged) { v.Caption = text }, 12, 13, false},
		"array of strings":  {func(v *kinds.Tagged) { v.Captions = make([]kinds.TaggedLabel, 1) }, 4, 5, false},
		"string in array":   {func(v *kinds.Tagged) { v.Captions = []kinds.TaggedLabel{text} }, 12, 13, false},
		"array of unions":   {func(v *kinds.Tagged) { v.Coats = make([]kinds.TaggedPaint, 1) }, 3, 4, false},
		"opaque in arm":     {func(v *kinds.Tagged) { v.Outcomes = []kinds.TaggedOutcome{{Data: []byte(text)}} }, 4096, 4097, false},
		"string in default": {func(v *kinds.Tagged) { v.Outcomes = []kinds.TaggedOutcome{{Status: 9, Reason: text}} }, 12, 13, false},
		"string in list":    {func(v *kinds.Tagged) { v.Entries = &kinds.TaggedEntry{Title: text} }, 12, 13, false},
		"enum with no arm":  {func(v *kinds.Tagged) { v.Coat.Shade = 2 }, 2, 70000, false},
		"discriminant":      {func(v *kinds.Tagged) { v.Coat.Shade = 2 }, 2, 1, false},
		"int discriminant":  {func(v *kinds.Tagged) { v.Move.By = -1 }, 1<<32 - 1, 1, false},
		"bool discriminant": {func(v *kinds.Tagged) { v.Perhaps.Known = true }, 1, 2, true},
		"enum":              {func(v *kinds.Tagged) { v.Tint = 2 }, 70000, 1, true},
		"bool":              {func(v *kinds.Tagged) { v.Flag = true }, 1, 2, true},
		"optional":          {func(v *kinds.Tagged) { v.Spare = new(uint32) }, 1, 2, true},
	} {
		var claim kinds.TaggedClaim
		tc.reach(&claim.Value)
		head := bytes.TrimRight(marshal(t, claim), text)
		for value, want := range map[uint32]error{tc.legal: nil, tc.wrong: oncrpc.ErrGarbageArgs} {
			var args encoded
			args.Write(head[:len(head)-4])
			args.Write(binary.BigEndian.AppendUint32(nil, value))
			args.Write(make([]byte, 5000))
			if err := goServer.Call(t.Context(), kinds.ProcCheck, &args, new(bool)); err != want {
				t.Errorf("%s at %d: Go's server says %v", name, value, err)
			}
			if err := c.Call(t.Context(), kinds.ProcCheck, &args, new(bool)); err != want && !tc.laxC {
				t.Errorf("%s at %d: C's server says %v", name, value, err)
			}
		}
	}
}
