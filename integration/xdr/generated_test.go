// Package xdr_test runs package oncrpc on code from other people's XDR generators.
package xdr_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"reflect"
	"runtime"
	"strings"
	"testing"

	"github.com/buildbarn/go-xdr/pkg/protocols/mount"
	"github.com/buildbarn/go-xdr/pkg/protocols/nfsv3"
	"github.com/buildbarn/go-xdr/pkg/protocols/nfsv4"
	"github.com/xdrpp/goxdr/xdr"
	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/integration/xdr/kinds"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

// unregistered has what happened before TestMain registered the generators' code.
var unregistered struct{ goxdrUnion, goxdrList, goxdrPlain, buildbarnUnion error }

func TestMain(m *testing.M) {
	_, unregistered.goxdrUnion = oncrpc.Marshal(kinds.Paint{Shade: kinds.RED})
	_, unregistered.goxdrList = oncrpc.Marshal(kinds.Entry{})
	_, unregistered.goxdrPlain = oncrpc.Marshal(kinds.RED)
	_, unregistered.buildbarnUnion = oncrpc.Unmarshal(words(70, 0), new(nfsv3.Read3res))

	oncrpc.RegisterGoxdr(xdr.XdrType.XdrMarshal)
	oncrpc.RegisterUnion(nfsv3.ReadRead3res)
	goleak.VerifyTestMain(m)
}

func words(w ...uint32) []byte {
	b, _ := binary.Append(nil, binary.BigEndian, w)
	return b
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %.300v, want %q", err, text)
	}
}

func proc(number uint32) oncrpc.Procedure {
	return oncrpc.Procedure{Program: kinds.Program, Version: kinds.Version, Number: number}
}

func connect(t *testing.T, mux *oncrpc.Mux) (*oncrpc.Client, *xprt.Client) {
	t.Helper()
	p := memlink.New()
	l, err := xprt.Listen(t.Context(), p, "server:0")
	if err != nil {
		t.Fatal(err)
	}
	server := &xprt.Server{Handler: mux, InlineSize: 8192}
	go func() { _ = server.Serve(l) }()
	t.Cleanup(func() { server.Close() })
	conn, err := xprt.Dial(t.Context(), p, l.Info().LocalAddr.String(), nil)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return oncrpc.NewClient(conn, kinds.Program, kinds.Version, nil), conn
}

func pattern(size int) []byte { return bytes.Repeat([]byte("abcdefg"), size/7+1)[:size] }

func TestAdaptersAreAskedFor(t *testing.T) {
	wantError(t, unregistered.goxdrUnion, "call oncrpc.RegisterGoxdr(")
	wantError(t, unregistered.goxdrList, "call oncrpc.RegisterGoxdr(")
	wantError(t, unregistered.buildbarnUnion, "call oncrpc.RegisterUnion(ReadRead3res)")
	if unregistered.goxdrPlain != nil {
		t.Error(unregistered.goxdrPlain)
	}
}

func TestGoxdrBytes(t *testing.T) {
	for seed := range uint32(50) {
		want, err := oncrpc.Marshal(kinds.Make(seed))
		var value kinds.All
		n, decodeErr := oncrpc.Unmarshal(want, &value)
		got, encodeErr := oncrpc.Marshal(value)
		var own bytes.Buffer
		value.XdrMarshal(xdr.XdrOut{Out: &own}, "")
		if err := errors.Join(err, decodeErr, encodeErr); err != nil || n != len(want) || !bytes.Equal(got, want) || !bytes.Equal(own.Bytes(), want) {
			t.Fatalf("seed %d: %v", seed, err)
		}
	}
}

func TestBuildbarnBytes(t *testing.T) {
	type withMore struct {
		nfsv3.Diropargs3
		More uint32
	}
	for _, tc := range []struct {
		value any
		want  []byte
	}{
		{nfsv3.Read3res(&nfsv3.Read3res_default{Status: 70, Resfail: nfsv3.Read3resfail{FileAttributes: &nfsv3.PostOpAttr_FALSE{}}}), words(70, 0)},
		{&nfsv4.NfsArgop4_OP_GETFH{}, words(10)},
		{&nfsv4.Savefh4res{Status: 2}, words(2)},
		{nfsv3.Nfstime3{Seconds: 1, Nseconds: 2}, words(1, 2)},
		{withMore{nfsv3.Diropargs3{Dir: nfsv3.NfsFh3{Data: []byte{9}}}, 7}, words(1, 9<<24, 0, 7)},
	} {
		if got, err := oncrpc.Marshal(tc.value); err != nil || !bytes.Equal(got, tc.want) {
			t.Errorf("%T: %x, want %x: %v", tc.value, got, tc.want, err)
		}
	}
}

func TestFaultsAreNamed(t *testing.T) {
	ring, goxdrRing := new(nfsv3.Entry3), new(kinds.Entry)
	ring.Nextentry, goxdrRing.Next = ring, goxdrRing
	for want, value := range map[string]any{
		"kinds.All.captions[]: a length of 13 is over the bound of 12": &kinds.All{Captions: []string{"thirteen long"}},
		"kinds.All.tint: 1 is not a value of the enum":                 &kinds.All{Tint: 1},
		"kinds.All.coat: invalid Shade":                                &kinds.All{Coat: kinds.Paint{Shade: kinds.GREEN}},
		"kinds.All.coats: _XdrVec_3_Paint length 4":                    &kinds.All{Coats: make([]kinds.Paint, 4)},
		"….next.next": goxdrRing,
		"nfsv3.Read3resok.FileAttributes: it is nil": &nfsv3.Read3resok{},
		"exceeds field's maximum of 64":              &nfsv3.NfsFh3{Data: make([]byte, 65)},
		"too long a linked list":                     ring,
	} {
		_, err := oncrpc.Marshal(value)
		wantError(t, err, want)
	}
	for want, into := range map[string]any{
		"is one arm of a union":      new(nfsv3.Read3res_default),
		"may be XDR's optional data": new(mount.Exports),
		"put it in a struct":         new(*kinds.Paint),
	} {
		_, err := oncrpc.Unmarshal(words(0, 0), into)
		wantError(t, err, want)
	}
}

func TestHostileMessagesBuyLittle(t *testing.T) {
	for name, tc := range map[string]struct {
		msg  []byte
		into any
		want string
	}{
		"goxdr list":       {bytes.Repeat(words(0, 0, 0, 1), 1<<18), new(kinds.Entry), "too long a linked list"},
		"buildbarn list":   {bytes.Repeat(words(0, 1), 1<<19), new(mount.Groupnode), "too long a linked list"},
		"goxdr opaque":     {words(0, 4096), new(kinds.Outcome), "ends too soon"},
		"buildbarn opaque": {words(0, 0, 0, 0, 0, 1<<32-1), new(nfsv3.Write3args), "ends too soon"},
		"buildbarn array":  {words(0, 0, 1<<32-1), new(nfsv4.Compound4args), "ends too soon"},
		"small opaques":    {append(words(0, 0, 1<<17), bytes.Repeat(words(22, 1, 0), 1<<17)...), new(nfsv4.Compound4args), "too much memory"},
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := oncrpc.Unmarshal(tc.msg, tc.into)
		runtime.ReadMemStats(&after)
		wantError(t, err, tc.want)
		if used := after.TotalAlloc - before.TotalAlloc; used > 4*uint64(1<<20+8*len(tc.msg)) {
			t.Errorf("%s: %d bytes bought %d", name, len(tc.msg), used)
		}
	}
	if _, err := oncrpc.Unmarshal(append(bytes.Repeat(words(0, 0, 0, 1), 8000), words(0, 0, 0, 0)...), new(kinds.Entry)); err != nil {
		t.Errorf("a list of 8,000: %.300v", err)
	}
}

// The attributes and the count are all equal to the data's length, so nothing
// but its place tells the length word from them.
func TestBuildbarnReadAndWrite(t *testing.T) {
	var mux oncrpc.Mux
	oncrpc.Handle(&mux, proc(6), func(_ context.Context, _ *oncrpc.Request, args *nfsv3.Read3args, result *nfsv3.Read3res) error {
		attr := &nfsv3.PostOpAttr_TRUE{Attributes: nfsv3.Fattr3{Uid: args.Count, Size: uint64(args.Count)}}
		*result = &nfsv3.Read3res_NFS3_OK{Resok: nfsv3.Read3resok{FileAttributes: attr, Count: args.Count, Eof: true, Data: pattern(int(args.Count))}}
		return nil
	})
	for number, borrow := range map[uint32]bool{7: false, 8: true} {
		p := proc(number)
		p.Borrow = borrow
		oncrpc.Handle(&mux, p, func(_ context.Context, req *oncrpc.Request, args *nfsv3.Write3args, intact *bool) error {
			if chunks := req.Raw.Payloads; len(chunks) > 0 && &chunks[0].Data[0] == &args.Data[0] {
				t.Errorf("Borrow is %t, and the argument is not a copy", borrow)
			}
			*intact = bytes.Equal(args.Data, pattern(int(args.Count))) && len(args.File.Data) == 32
			return nil
		})
	}
	c, conn := connect(t, &mux)
	file := nfsv3.NfsFh3{Data: make([]byte, 32)}
	for _, size := range []uint32{0, 1, 4, 32, 1025, 70_001, 1 << 20} {
		for _, room := range []uint32{size, 1 << 20} {
			var result nfsv3.Read3res
			sink := make([]byte, room)
			err := c.Do(t.Context(), &oncrpc.Call{Procedure: 6, Args: &nfsv3.Read3args{File: file, Count: size}, Result: &result, Sinks: [][]byte{sink}, MaxResult: 128})
			ok, _ := result.(*nfsv3.Read3res_NFS3_OK)
			if err != nil || ok.Resok.Count != size || !ok.Resok.Eof || !bytes.Equal(ok.Resok.Data, pattern(int(size))) || size > 0 && &ok.Resok.Data[0] != &sink[0] {
				t.Fatalf("reading %d bytes into %d: %v", size, room, err)
			}
		}
		for _, number := range []uint32{7, 8} {
			var intact bool
			if err := c.Call(t.Context(), number, &nfsv3.Write3args{File: file, Count: size, Data: pattern(int(size))}, &intact); err != nil || !intact {
				t.Fatalf("writing %d bytes: %v", size, err)
			}
		}
	}
	if s := conn.Stats(); s.ReadChunks < 4 || s.ReplyChunks < 9 || s.LongCalls+s.WriteChunks > 0 {
		t.Errorf("%+v", s)
	}
}

func TestBuildbarnCompoundWithSeveralSinks(t *testing.T) {
	want := nfsv4.Compound4res{}
	for _, size := range []int{4, 0, 50_001, 4} {
		want.Resarray = append(want.Resarray, &nfsv4.NfsResop4_OP_READ{Opread: &nfsv4.Read4res_NFS4_OK{Resok4: nfsv4.Read4resok{Data: pattern(size)}}})
	}
	var mux oncrpc.Mux
	oncrpc.Handle(&mux, proc(1), func(_ context.Context, _ *oncrpc.Request, _ *struct{}, result *nfsv4.Compound4res) error {
		*result = want
		return nil
	})
	c, conn := connect(t, &mux)
	var got nfsv4.Compound4res
	sinks := [][]byte{make([]byte, 8), make([]byte, 8), make([]byte, 60_000)}
	if err := c.Do(t.Context(), &oncrpc.Call{Procedure: 1, Result: &got, Sinks: sinks, MaxResult: 128}); err != nil || !reflect.DeepEqual(got, want) {
		t.Fatal(err)
	}
	if err := c.Do(t.Context(), &oncrpc.Call{Procedure: 1, Result: &got, Sinks: [][]byte{make([]byte, 3, 8)}}); !errors.Is(err, xprt.ErrBadReply) {
		t.Errorf("with too short a sink: %v", err)
	}
	if !bytes.Equal(sinks[2][:50_001], pattern(50_001)) || conn.Stats().WriteChunks != 0 {
		t.Errorf("%+v", conn.Stats())
	}
}

// What lies in a chunk is held to its bound too, and a string may lie in one.
func TestChunksInGeneratedArguments(t *testing.T) {
	type lookup struct{ Dir, Name oncrpc.Payload }
	var mux oncrpc.Mux
	oncrpc.Handle(&mux, proc(1), func(_ context.Context, _ *oncrpc.Request, args *nfsv3.Diropargs3, name *string) error {
		*name = args.Name
		return nil
	})
	mux.HandleRaw(proc(2), func(_ context.Context, req *oncrpc.Request) error {
		var args nfsv3.Diropargs3
		if _, err := args.ReadFrom(req.Args()); err != nil {
			return oncrpc.ErrGarbageArgs
		}
		return req.Encode(args.Name)
	})
	c, conn := connect(t, &mux)
	for _, number := range []uint32{1, 2} {
		var name string
		if err := c.Call(t.Context(), number, lookup{Name: pattern(20_001)}, &name); err != nil || name != string(pattern(20_001)) {
			t.Errorf("a long name: %v", err)
		}
		if err := c.Call(t.Context(), number, lookup{Dir: pattern(20_001)}, &name); err != oncrpc.ErrGarbageArgs {
			t.Errorf("a long handle: %v", err)
		}
	}
	if conn.Stats().ReadChunks != 4 {
		t.Errorf("%+v", conn.Stats())
	}
}

// sender is the adapter for goxdr's client stubs.
type sender struct{ *oncrpc.Client }

func (s sender) SendCall(ctx context.Context, p xdr.XdrProc) error {
	return s.Call(ctx, p.Proc(), p.GetArg(), p.GetRes())
}

// stubs is the adapter for goxdr's server stubs.
func stubs(server xdr.XdrSrv) func(context.Context, *oncrpc.Request) error {
	return func(ctx context.Context, req *oncrpc.Request) error {
		p := server.GetProc(req.Procedure)
		if err := req.Decode(p.GetArg()); err != nil {
			return err
		}
		p.SetContext(ctx)
		p.Do()
		return req.Encode(p.GetRes())
	}
}

type service struct{}

func (service) MAKE(seed uint32) kinds.All { return kinds.All{U: seed, Blob: pattern(int(seed))} }
func (service) CHECK(c kinds.Claim) bool   { return bytes.Equal(c.Value.Blob, pattern(int(c.Seed))) }

func TestGoxdrStubs(t *testing.T) {
	var mux oncrpc.Mux
	for _, number := range []uint32{kinds.ProcMake, kinds.ProcCheck} {
		mux.HandleRaw(proc(number), stubs(kinds.KINDS_V1_Server{Srv: service{}}))
	}
	oncrpc.Handle(&mux, proc(3), func(_ context.Context, _ *oncrpc.Request, args, result *string) error {
		*result = *args
		return nil
	})
	c, conn := connect(t, &mux)
	client := kinds.KINDS_V1_Client{Send: sender{c}, Ctx: t.Context()}
	if made := client.MAKE(30_001); made.U != 30_001 || !client.CHECK(kinds.Claim{Seed: 30_001, Value: made}) || conn.Stats().ReadChunks != 1 {
		t.Errorf("%+v", conn.Stats())
	}

	label := "stale"
	if err := c.Call(t.Context(), 3, "fits", kinds.XDR_Label(&label)); err != nil || label != "fits" {
		t.Errorf("into a typedef: %q, %v", label, err)
	}
	if err := c.Call(t.Context(), 3, "thirteen long", kinds.XDR_Label(&label)); !errors.Is(err, xprt.ErrBadReply) || label != "" {
		t.Errorf("past a typedef's bound: %q, %v", label, err)
	}
}

// FuzzGenerated holds what decodes to the generator's own encoding of it.
func FuzzGenerated(f *testing.F) {
	f.Add(make([]byte, 200), uint8(0), []byte(nil))
	f.Add(words(0, 0, 1, 38, 0, 0, 0, 0, 0, 0, 0, 3), uint8(12), []byte("abc"))
	f.Fuzz(func(t *testing.T, msg []byte, position uint8, chunk []byte) {
		req := oncrpc.Request{Raw: &xprt.Request{Msg: msg}}
		if position > 0 && 4*int(position) <= len(msg) {
			req.Raw.Payloads = []xprt.Payload{{Position: 4 * int(position), Data: chunk}}
		}
		var all kinds.All
		if req.Decode(&all) == nil {
			var own bytes.Buffer
			all.XdrMarshal(xdr.XdrOut{Out: &own}, "")
			if got, err := oncrpc.Marshal(&all); err != nil || !bytes.Equal(got, own.Bytes()) {
				t.Fatalf("%x, want %x: %v", got, own.Bytes(), err)
			}
		}
		var compound nfsv4.Compound4args
		if req.Decode(&compound) == nil {
			var own bytes.Buffer
			_, ownErr := compound.WriteTo(&own)
			whole, _ := io.ReadAll(req.Args())
			got, err := oncrpc.Marshal(&compound)
			if err != nil || ownErr != nil || !bytes.Equal(got, own.Bytes()) || len(whole) < len(got) {
				t.Fatalf("%x, want %x: %v, %v", got, own.Bytes(), err, ownErr)
			}
		}
	})
}
