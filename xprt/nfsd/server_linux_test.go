package nfsd_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	proto "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
)

// export returns a Dir that has those files, and its path.
func export(t testing.TB, names ...string) (*nfsd.Dir, string) {
	path := memoryDir(t)
	tree(t, path, names...)
	must(t, os.Chmod(path, 0o777))
	return openDir(t, path, memoryDir(t)), path
}

// noAttrs is a sattr3 that sets nothing.
var noAttrs = xdr(false, false, false, false, 0, 0)

func TestWhoIsServed(t *testing.T) {
	dir, _ := export(t)
	var log bytes.Buffer
	srv := newServer(t, dir, &nfsd.Config{Telemetry: xprt.Telemetry{Logger: slog.New(slog.NewTextHandler(&log, nil))}})
	for addr, served := range map[string]bool{"127.0.0.9:1": true, "[::1]:1": true, "[::ffff:127.0.0.1]:1": true, "192.0.2.1:1": false} {
		p := &peer{t: t, srv: srv, addr: netip.MustParseAddrPort(addr)}
		if reply, _ := p.send(t.Context(), p.message(proto.ProgramMount, 3, proto.MountMnt, xdr("/"))); reply.Denied == served {
			t.Errorf("%s gets %+v", addr, reply)
		}
	}
	must(t, srv.Close())
	if !strings.Contains(log.String(), "192.0.2.1") {
		t.Errorf("the log does not name the stranger: %s", &log)
	}
}

func TestRootIsSquashed(t *testing.T) {
	needRoot(t)
	dir, path := export(t, "private")
	must(t, os.Chmod(path+"/private", 0o660))
	p := &peer{t: t, srv: newServer(t, dir, nil)}
	for _, id := range []uint32{0, 1<<32 - 1} {
		p.cred.UID, p.cred.GID, p.cred.GIDs = id, id, []uint32{id}
		p.call3(proto.ErrAccess, proto.ProcRead, p.lookup3("private"), uint64(0), 1)
		// A client may name root as the owner of what it makes.
		p.call3(proto.OK, proto.ProcMkdir, p.mnt(proto.OK, "/"), fmt.Sprint(id), false, true, 0, true, 0, false, 0, 0)
		info, err := os.Stat(fmt.Sprint(path, "/", id))
		must(t, err)
		if st := info.Sys().(*syscall.Stat_t); st.Uid != 65534 || st.Gid != 65534 {
			t.Errorf("user %d makes a directory of %d:%d", id, st.Uid, st.Gid)
		}
	}
}

func TestBadCalls(t *testing.T) {
	dir, path := export(t, "file", "dir/sub/")
	p := connect(t, newServer(t, dir, trusting), "c").ready()
	top, file := p.mnt(proto.OK, "/../dir/.."), p.lookup3("file")
	if !bytes.Equal(p.lookup3(".."), top) || !bytes.Equal(top, []byte("\x01"+dir.Info().Root)) {
		t.Error("the root is not its own parent, or its handle is not the byte 1 and then the backend's")
	}
	p.mnt(proto.OK, "dir//sub/")
	p.mnt(proto.ErrNotDir, "/file")
	for _, name := range []string{"", "dir/sub", "../x", "file\x00"} {
		p.call3(proto.ErrInval, proto.ProcLookup, top, name)
		p.call3(proto.ErrInval, proto.ProcRename, top, "file", top, name)
		p.call3(proto.ErrInval, proto.ProcLink, file, top, name)
		p.call3(proto.ErrInval, proto.ProcMkdir, top, name, noAttrs)
	}
	p.call3(proto.ErrInval, proto.ProcRmdir, top, "..")
	p.call3(proto.ErrNameTooLong, proto.ProcLookup, top, strings.Repeat("x", 256))
	p.call3(proto.ErrBadHandle, proto.ProcGetattr, "\x02from a later release")
	p.call3(proto.ErrStale, proto.ProcGetattr, "\x01made up")
	p.call3(proto.ErrIsDir, proto.ProcRemove, top, "dir")
	p.call3(proto.ErrFBig, proto.ProcWrite, file, uint64(1<<63-1), 1, 0, "x")
	p.call3(proto.ErrFBig, proto.ProcSetattr, file, false, false, false, true, uint64(1<<63), 0, 0, false)
	p.call3(proto.ErrNotSync, proto.ProcSetattr, file, noAttrs, true, 1, 1)
	p.call3(proto.ErrTooSmall, proto.ProcReaddirPlus, top, uint64(0), uint64(0), 10, 10)

	p.do(proto.ErrBadName, putRoot, xdr(proto.OpLookup, ".."))
	p.do(proto.ErrNoEnt, putRoot, xdr(proto.OpLookupP))
	p.do(proto.ErrNoFileHandle, xdr(proto.OpGetFH))
	p.do(proto.ErrBadXDR, putRoot, xdr(proto.OpRemove, 1000))
	p.do(proto.ErrNotSupp, putRoot, xdr(proto.OpLayoutGet))
	p.do(proto.ErrOpIllegal, xdr(proto.OpSeek))
	p.do(proto.ErrBadOwner, putRoot, xdr(proto.OpSetattr, proto.StateID{}, proto.BitmapOf(proto.AttrOwner), []byte(xdr("ann@example.com"))))
	p.do(proto.ErrAttrNotSupp, putRoot, xdr(proto.OpSetattr, proto.StateID{}, proto.BitmapOf(proto.AttrACL), ""))
	p.alone(proto.ErrOpNotInSession, putRoot)

	// The name is in a Read chunk, so what follows its length is not the name.
	msg := p.message(proto.ProgramNFS, 3, proto.ProcRemove, xdr(top, "file"))
	if reply, _ := p.send(t.Context(), msg, xprt.Payload{Position: len(msg) - 4, Data: []byte("else")}); reply.Stat != rpcmsg.GarbageArgs {
		t.Errorf("a name in a chunk gets %+v", reply)
	}
	must(t, errorOf(os.Stat(path+"/file")))
}

func TestVersion3RunsAChangeOnce(t *testing.T) {
	dir, _ := export(t, "file")
	p := &peer{t: t, srv: newServer(t, dir, trusting)}
	top := p.mnt(proto.OK, "/")
	remove := p.message(proto.ProgramNFS, 3, proto.ProcRemove, xdr(top, "file"))
	for range 2 {
		_, d := p.send(t.Context(), remove)
		p.expect(proto.OK, d)
	}

	// An exclusive create needs no cache, and so holds through a restart.
	p.call3(proto.OK, proto.ProcCreate, top, "new", proto.CreateExclusive, uint64(1<<63|7))
	p.srv = newServer(t, dir, trusting)
	p.call3(proto.OK, proto.ProcCreate, top, "new", proto.CreateExclusive, uint64(1<<63|7))
	p.call3(proto.ErrExist, proto.ProcCreate, top, "new", proto.CreateExclusive, uint64(8))
}

func TestVerifierChangesWhenDataMayBeLost(t *testing.T) {
	dir, _ := export(t, "file")
	b := &flaky{Backend: dir}
	p := connect(t, newServer(t, b, trusting), "c").ready()
	file := p.at("file")
	write := func(how int, wantSyncs uint64) (verifier uint64) {
		t.Helper()
		b.syncs.Store(0)
		d := p.do(proto.OK, file, writeOp(proto.StateID{}, how, "data"))
		if _, committed := d.Word(), d.Word(); b.syncs.Load() != wantSyncs || committed != uint32(2*wantSyncs) {
			t.Errorf("a WRITE with stability %d makes %d syncs, and claims %d", how, b.syncs.Load(), committed)
		}
		return d.Uint64()
	}
	last := write(proto.Unstable, 0)
	if write(proto.DataSync, 1) != last || write(proto.FileSync, 1) != last || p.do(proto.OK, file, commitOp).Uint64() != last || b.syncs.Load() != 2 {
		t.Error("the verifier changes with no loss, or COMMIT does not sync")
	}
	// One user at a quota must not make all others write again.
	b.write = fail(syscall.EDQUOT)
	p.do(proto.ErrDQuot, file, writeOp(proto.StateID{}, proto.Unstable, "data"))
	if b.write = nil; write(proto.Unstable, 0) != last {
		t.Error("the verifier changes for a refused WRITE")
	}
	for _, loss := range []func(){
		func() {
			b.sync = fail(syscall.ENOSPC)
			p.do(proto.ErrNoSpace, file, commitOp)
		},
		func() { b.losses.Add(1) },
		func() {
			b.sync = func(context.Context) error { b.losses.Add(1); return nil }
			p.do(proto.ErrDelay, file, writeOp(proto.StateID{}, proto.FileSync, "data"))
		},
		func() { p = connect(t, newServer(t, b, trusting), "c").ready() },
	} {
		loss()
		if now := write(proto.Unstable, 0); now == last {
			t.Error("the verifier is the same after a loss")
		} else {
			last = now
		}
	}
}

// A spy notes the buffers that a backend is given, and may lend its own.
type spy struct {
	nfsd.Backend
	buf, lend []byte
	returned  int
}

func (s *spy) Read(ctx context.Context, c *nfsd.Caller, h nfsd.Handle, offset int64, buf []byte) (nfsd.ReadResult, error) {
	s.buf = buf
	if s.lend != nil {
		return nfsd.ReadResult{Data: s.lend, Done: func() { s.returned++ }}, nil
	}
	return s.Backend.Read(ctx, c, h, offset, buf)
}

func (s *spy) Write(ctx context.Context, c *nfsd.Caller, h nfsd.Handle, offset int64, data []byte) (nfsd.Attr, error) {
	s.buf = data
	return s.Backend.Write(ctx, c, h, offset, data)
}

// oneBuffer stands in for a transport's pool.
type oneBuffer []byte

func (b oneBuffer) Get(size int) ([]byte, error) { return b[:size], nil }

// A hotPath repeats a READ or a WRITE of 4 KiB, as a transport would hand it over.
type hotPath struct {
	p      *peer
	req    xprt.Request
	resp   xprt.Response
	memory xprt.ReplyMemory
	seqAt  int
}

func newHotPath(t testing.TB, b nfsd.Backend, name string) *hotPath {
	p := connect(t, newServer(t, b, trusting), "c").ready()
	p.cred.UID = uint32(os.Geteuid())
	h := &hotPath{p: p, memory: make(oneBuffer, 4096), resp: xprt.Response{Msg: make([]byte, 512)}}
	file, file3 := p.at("file"), p.lookup3("file")
	id := p.open(proto.OK, file, "o", proto.ShareBoth, 0)
	p.do(proto.OK, file, writeOp(id, proto.Unstable, string(make([]byte, 4096))))
	switch name {
	case "READ3":
		h.req.Msg = p.message(proto.ProgramNFS, 3, proto.ProcRead, xdr(file3, uint64(0), 4096))
	case "WRITE3":
		h.req.Msg = p.message(proto.ProgramNFS, 3, proto.ProcWrite, xdr(file3, uint64(0), 4096, proto.Unstable, 4096))
	case "READ4":
		h.req.Msg = p.compoundMessage(p.sequence(false), file, readOp(id, 4096))
	case "WRITE4":
		h.req.Msg = p.compoundMessage(p.sequence(true), file, xdr(proto.OpWrite, id, uint64(0), proto.Unstable, 4096))
	}
	if strings.HasPrefix(name, "WRITE") {
		h.req.Payloads = []xprt.Payload{{Position: len(h.req.Msg), Data: make([]byte, 4096)}}
	}
	if h.req.MaxReply = 8192; strings.HasSuffix(name, "4") {
		h.seqAt = bytes.Index(h.req.Msg, p.session) + 16
	}
	return h
}

func (h *hotPath) run() {
	e := proto.Encoder{Msg: h.req.Msg}
	h.p.xid++
	e.SetWord(0, h.p.xid)
	if h.seqAt > 0 {
		e.SetWord(h.seqAt, h.p.seq)
		h.p.seq++
	}
	h.resp = xprt.Response{Msg: h.resp.Msg[:0], Payloads: h.resp.Payloads[:0], Memory: h.memory}
	h.p.srv.ServeRPC(context.Background(), &h.req, &h.resp)
	if [8]byte(h.resp.Msg[20:]) != [8]byte{} {
		h.p.t.Fatalf("the reply is %x", h.resp.Msg)
	}
}

var hotPaths = []string{"READ3", "WRITE3", "READ4", "WRITE4"}

func TestDataIsNotCopied(t *testing.T) {
	for _, name := range hotPaths {
		dir, _ := export(t, "file")
		b := &spy{Backend: dir}
		h := newHotPath(t, b, name)
		h.run()
		if moved := slices.Concat(h.req.Payloads, h.resp.Payloads)[0].Data; &moved[0] != &b.buf[0] || len(moved) != 4096 {
			t.Errorf("%s: the backend's buffer is not the transport's", name)
		}
		if b.lend = []byte("lent"); len(h.resp.Payloads) > 0 {
			h.run()
			early := b.returned
			if h.resp.Done(); &h.resp.Payloads[0].Data[0] != &b.lend[0] || early != 0 || b.returned != 1 {
				t.Errorf("%s: a loan is copied, or is not returned once the reply has left", name)
			}
		}
	}
}

func TestReadAndWriteDoNotAllocate(t *testing.T) {
	if race.Enabled {
		t.Skip("the race detector empties pools")
	}
	for _, name := range hotPaths {
		dir, _ := export(t, "file")
		h := newHotPath(t, dir, name)
		for i := 0; i < 80_000 && name == "WRITE3"; i++ { // This fills the reply cache.
			h.run()
		}
		if n := testing.AllocsPerRun(1000, h.run); n != 0 {
			t.Errorf("%s allocates %v times", name, n)
		}
	}
}

func BenchmarkHandler(b *testing.B) {
	for _, name := range hotPaths {
		b.Run(name, func(b *testing.B) {
			dir, _ := export(b, "file")
			h := newHotPath(b, dir, name)
			b.ReportAllocs()
			for b.Loop() {
				h.run()
			}
		})
	}
}

func TestReadFitsTheRoomOnOffer(t *testing.T) {
	for _, name := range []string{"READ3", "READ4"} {
		dir, _ := export(t, "file")
		h := newHotPath(t, dir, name)
		h.req.MaxReply = 1000
		if h.run(); len(h.resp.Msg)+len(h.resp.Payloads[0].Data) != 1000 {
			t.Errorf("%s puts %d bytes and %d of data in a reply of 1000", name, len(h.resp.Msg), len(h.resp.Payloads[0].Data))
		}
		h.req.WriteChunks = []int{2001}
		if h.run(); len(h.resp.Payloads[0].Data) != 2001 {
			t.Errorf("%s puts %d bytes in a chunk of 2001", name, len(h.resp.Payloads[0].Data))
		}
	}
}

// An unchecked is a Dir that has the server check its callers, and itself acts as root.
type unchecked struct{ nfsd.Backend }

func (u unchecked) Info() nfsd.Info { return nfsd.Info{Root: u.Backend.Info().Root} }

// TestServerChecksAsTheKernelDoes makes the same calls where the kernel decides, and
// where the server does.
func TestServerChecksAsTheKernelDoes(t *testing.T) {
	needRoot(t)
	outcomes := func(mode fs.FileMode, uid, gid uint32, wrap func(nfsd.Backend) nfsd.Backend) (statuses []uint32) {
		dir, path := export(t, "dir/file", "dir/other", "dir/sub/")
		p := &peer{t: t, srv: newServer(t, wrap(dir), trusting)}
		parent := p.mnt(proto.OK, "/dir")
		file := p.call3(proto.OK, proto.ProcLookup, parent, "file").Opaque(proto.MaxHandle3)
		for _, name := range []string{"/dir", "/dir/file", "/dir/other"} {
			must(t, errors.Join(os.Chown(path+name, 1000, 100), os.Chmod(path+name, mode)))
		}
		p.cred.UID, p.cred.GID = uid, gid
		for _, call := range []struct {
			procedure uint32
			args      raw
		}{
			{proto.ProcLookup, xdr(parent, "file")},
			{proto.ProcLookup, xdr(file, "file")},
			{proto.ProcReaddir, xdr(parent, uint64(0), uint64(0), 4096)},
			{proto.ProcRead, xdr(file, uint64(0), 1)},
			{proto.ProcRead, xdr(parent, uint64(0), 1)},
			{proto.ProcReadlink, xdr(file)},
			{proto.ProcWrite, xdr(file, uint64(0), 1, 0, "x")},
			{proto.ProcSetattr, xdr(file, false, false, false, true, uint64(0), 0, 0, false)},
			{proto.ProcSetattr, xdr(file, false, false, false, false, 1, 1, false)},
			{proto.ProcSetattr, xdr(file, false, false, false, false, 0, 2, 5, 5, false)},
			{proto.ProcSetattr, xdr(file, false, false, true, 7, false, 0, 0, false)},
			{proto.ProcSetattr, xdr(file, true, 0o777, false, false, false, 0, 0, false)},
			{proto.ProcSetattr, xdr(file, false, true, 7, false, false, 0, 0, false)},
			{proto.ProcMkdir, xdr(parent, "new", noAttrs)},
			{proto.ProcMknod, xdr(parent, "device", proto.TypeBlock, noAttrs, 8, 0)},
			{proto.ProcRename, xdr(parent, "other", parent, "moved")},
			{proto.ProcRemove, xdr(parent, "file")},
		} {
			_, d := p.send(t.Context(), p.message(proto.ProgramNFS, 3, call.procedure, call.args))
			statuses = append(statuses, d.Word())
		}
		return statuses
	}
	for _, mode := range []fs.FileMode{0, 0o751, 0o370, 0o764, 0o077, fs.ModeSticky | 0o777} {
		for _, user := range [][2]uint32{{0, 0}, {1000, 100}, {1001, 100}, {1001, 101}} {
			kernel := outcomes(mode, user[0], user[1], func(b nfsd.Backend) nfsd.Backend { return b })
			server := outcomes(mode, user[0], user[1], func(b nfsd.Backend) nfsd.Backend { return unchecked{b} })
			if !slices.Equal(kernel, server) {
				t.Errorf("%v as %v: the kernel gives\n%v, and the server\n%v", mode, user, kernel, server)
			}
		}
	}
}

func TestSpansAndMetrics(t *testing.T) {
	spans, reader := tracetest.NewSpanRecorder(), sdkmetric.NewManualReader()
	dir, _ := export(t, "file")
	cfg := &nfsd.Config{NoRootSquash: true, Telemetry: xprt.Telemetry{MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))}}
	tracer := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
	cfg.Telemetry.TracerProvider, cfg.Telemetry.TraceOneIn = tracer, xprt.TraceNone
	srv := newServer(t, dir, cfg)
	p := connect(t, srv, "c").ready()
	p.open(proto.OK, p.at("file"), "o", proto.ShareRead, 0)
	p.call3(proto.OK, proto.ProcRead, p.lookup3("file"), uint64(0), 100)

	ctx, call := tracer.Tracer("").Start(t.Context(), "call")
	p.send(ctx, p.compoundMessage(p.sequence(false), putRoot, xdr(proto.OpLookup, "missing")))

	var data metricdata.ResourceMetrics
	must(t, reader.Collect(t.Context(), &data))
	values := make(map[string]int64)
	for _, scope := range data.ScopeMetrics {
		for _, m := range scope.Metrics {
			for _, point := range m.Data.(metricdata.Sum[int64]).DataPoints {
				first, _ := point.Attributes.Get(0)
				values[m.Name+" "+first.Value.AsString()] = point.Value
			}
		}
	}
	want := map[string]int64{"nfs.server.operation.count LOOKUP": 2, "nfs.server.procedure.count READ": 1, "nfs.server.io transmit": 4, "nfsd.state open": 1}
	maps.DeleteFunc(want, func(name string, n int64) bool { return values[name] == n })
	if len(want) > 0 {
		t.Errorf("the metrics lack %v: %v", want, values)
	}

	must(t, srv.Close()) // which waits for the spans
	var got []string
	for _, span := range spans.Ended() {
		last := span.Attributes()[len(span.Attributes())-1].Value.AsString()
		got = append(got, fmt.Sprint(span.Name(), " ", last, " ", span.Parent().Equal(call.SpanContext())))
	}
	if want := []string{"SEQUENCE NFS4_OK true", "PUTROOTFH NFS4_OK true", "LOOKUP NFS4ERR_NOENT true"}; !slices.Equal(got, want) {
		t.Errorf("the spans are %q, want %q", got, want)
	}
}

func TestListenAndServe(t *testing.T) {
	srv := newServer(t, nfsd.FS(sampleFS()), nil)
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	wantError(t, "a port that is taken", srv.ListenAndServe(t.Context(), "127.0.0.1:0", taken.Addr().String()), syscall.EADDRINUSE)
	taken.Close()

	ctx, cancel := context.WithCancel(t.Context())
	served := make(chan error, 1)
	go func() { served <- srv.ListenAndServe(ctx, "", taken.Addr().String()) }()
	for len(served) == 0 {
		if conn, err := net.DialTimeout("tcp", taken.Addr().String(), time.Minute); err == nil {
			conn.Close()
			break
		}
	}
	mount := (&site{tcpAddr: taken.Addr().String()}).mount(t, "3", "tcp", "dir")
	must(t, errors.Join(errorOf(mount.Stat(ctx, "large")), mount.Close()))
	cancel()
	must(t, <-served)
}

// A recorder notes a change, and does not make it.
type recorder struct {
	unchecked
	change nfsd.Change
}

func (r *recorder) Setattr(ctx context.Context, c *nfsd.Caller, h nfsd.Handle, change nfsd.Change) (nfsd.Attr, error) {
	r.change = change
	return r.Getattr(ctx, c, h)
}

func TestNewOwnerClearsSetuid(t *testing.T) {
	dir, path := export(t, "file")
	must(t, os.Chmod(path+"/file", fs.ModeSetuid|fs.ModeSetgid|0o755))
	b := &recorder{unchecked: unchecked{dir}}
	p := &peer{t: t, srv: newServer(t, b, trusting)}
	for _, ids := range []raw{xdr(true, 7, false), xdr(false, true, 7)} {
		p.call3(proto.OK, proto.ProcSetattr, p.lookup3("file"), false, ids, false, 0, 0, false)
		if mode := b.change.Mode; mode == nil || *mode != 0o755 {
			t.Errorf("the backend is told %+v", b.change)
		}
	}
}
