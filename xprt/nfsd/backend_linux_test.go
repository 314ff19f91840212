package nfsd_test

// These tests have backends that are slow, fail, panic or lose their connection.

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"runtime"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/xprt"
	proto "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
)

// A hook runs before a backend's method, which fails with its error. It may be nil.
type hook func(context.Context) error

func (h hook) run(ctx context.Context) error {
	if h == nil {
		return nil
	}
	return h(ctx)
}

func fail(err error) hook { return func(context.Context) error { return err } }

func panics(context.Context) error { panic("a fault in the backend") }

// once returns a hook that does nothing after its first call.
func once(h hook) hook {
	var called atomic.Bool
	return func(ctx context.Context) error {
		if called.Swap(true) {
			return nil
		}
		return h(ctx)
	}
}

// A flaky is a backend whose storage fails when it is told to.
type flaky struct {
	nfsd.Backend
	lookup, access, write, sync, setattr, release hook

	syncs, losses atomic.Uint64
	holds         atomic.Int32
}

func (f *flaky) Info() nfsd.Info {
	info := f.Backend.Info()
	info.NeverBlocks = false // A hook may.
	return info
}

func (f *flaky) Losses() uint64 { return f.losses.Load() }

func (f *flaky) Lookup(ctx context.Context, c *nfsd.Caller, dir nfsd.Handle, name string) (nfsd.Handle, nfsd.Attr, error) {
	if err := f.lookup.run(ctx); err != nil {
		return "", nfsd.Attr{}, err
	}
	return f.Backend.Lookup(ctx, c, dir, name)
}

func (f *flaky) Access(ctx context.Context, c *nfsd.Caller, h nfsd.Handle) (fs.FileMode, nfsd.Attr, error) {
	if err := f.access.run(ctx); err != nil {
		return 0, nfsd.Attr{}, err
	}
	return f.Backend.Access(ctx, c, h)
}

func (f *flaky) Write(ctx context.Context, c *nfsd.Caller, h nfsd.Handle, offset int64, data []byte) (nfsd.Attr, error) {
	if err := f.write.run(ctx); err != nil {
		return nfsd.Attr{}, err
	}
	return f.Backend.Write(ctx, c, h, offset, data)
}

func (f *flaky) Sync(ctx context.Context, _ *nfsd.Caller, _ nfsd.Handle) error {
	f.syncs.Add(1)
	return f.sync.run(ctx)
}

func (f *flaky) Setattr(ctx context.Context, c *nfsd.Caller, h nfsd.Handle, change nfsd.Change) (nfsd.Attr, error) {
	if err := f.setattr.run(ctx); err != nil {
		return nfsd.Attr{}, err
	}
	return f.Backend.Setattr(ctx, c, h, change)
}

func (f *flaky) Hold(nfsd.Handle) func() {
	f.holds.Add(1)
	return func() {
		f.holds.Add(-1)
		_ = f.release.run(context.Background())
	}
}

// sendAndForget is send for a call whose reply is lost, or whose backend panics.
func (p *peer) sendAndForget(ctx context.Context, msg []byte) {
	defer func() { _ = recover() }()
	p.send(ctx, msg)
}

var commitOp = xdr(proto.OpCommit, uint64(0), 0)

// writeUnstable returns the verifier of a WRITE.
func (p *peer) writeUnstable(file raw) uint64 {
	p.t.Helper()
	d := p.do(proto.OK, file, writeOp(proto.StateID{}, proto.Unstable, "data"))
	d.Take(8)
	return d.Uint64()
}

func (p *peer) createOp(how raw, name string) raw {
	return xdr(proto.OpOpen, 0, proto.ShareBoth, 0, p.id, "o", proto.OpenCreate, how, proto.ClaimNull, name)
}

var exclusively = xdr(proto.CreateExclusive41, uint64(0x1234567812345678), 0, "")

// The reply to a call whose connection has ended is kept for its repeat. It must not say
// that the file has failed, however the backend reports the end.
func TestCallWhoseConnectionEnds(t *testing.T) {
	for name, tc := range map[string]struct {
		cause, err error
		mayBeLoss  bool
	}{
		"the context's error":    {io.EOF, context.Canceled, false},
		"its cause, as net/http": {io.EOF, fmt.Errorf("PUT: %w", io.EOF), false},
		"a cause with a status":  {syscall.ENODEV, syscall.ENODEV, false},
		"its own words, as gRPC": {io.EOF, errors.New("code = Canceled"), true},
	} {
		t.Run(name, func(t *testing.T) {
			dir, _ := export(t, "file")
			b := &flaky{Backend: dir}
			p := connect(t, newServer(t, b, trusting), "c").ready()
			file := p.at("file")
			before := p.writeUnstable(file)
			ctx, cut := context.WithCancelCause(t.Context())
			cut(tc.cause)
			b.write = fail(tc.err)

			write4 := []raw{p.sequence(true), file, writeOp(proto.StateID{}, proto.Unstable, "x")}
			p.send(ctx, p.compoundMessage(write4...))
			p.alone(proto.ErrDelay, write4...)

			write3 := p.message(proto.ProgramNFS, 3, proto.ProcWrite, xdr(p.lookup3("file"), uint64(0), 1, proto.Unstable, "x"))
			p.send(ctx, write3)
			_, d := p.send(t.Context(), write3)
			p.expect(proto.ErrDelay, d)

			if changed := p.do(proto.OK, file, commitOp).Uint64() != before; changed != tc.mayBeLoss {
				t.Errorf("the verifier has changed: %v", changed)
			}
		})
	}
}

// noMemory is the memory of a connection that has ended.
type noMemory struct{}

func (noMemory) Get(int) ([]byte, error) { return nil, io.EOF }

func TestReadThatWasWaitingForMemory(t *testing.T) {
	dir, _ := export(t, "file")
	p := connect(t, newServer(t, dir, trusting), "c").ready()
	file := p.at("file")
	read := []raw{p.sequence(false), file, readOp(proto.StateID{}, 100)}
	ctx, cut := context.WithCancelCause(t.Context())
	cut(io.EOF)
	p.srv.ServeRPC(ctx, &xprt.Request{Msg: p.compoundMessage(read...), MaxReply: 1 << 20}, &xprt.Response{Memory: noMemory{}})
	p.alone(proto.ErrDelay, read...)

	// An OPEN makes the call outlast its connection.
	read = []raw{p.sequence(true), file, p.openOp("o", proto.ShareRead, 0), readOp(proto.CurrentStateID, 100)}
	p.srv.ServeRPC(ctx, &xprt.Request{Msg: p.compoundMessage(read...), MaxReply: 1 << 20}, &xprt.Response{Memory: noMemory{}})
	p.alone(proto.ErrDelay, read...)
}

func TestChangeOutlastsItsConnection(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		for takes, want := range map[time.Duration]error{time.Minute: nil, time.Hour: context.Canceled} {
			dir, _ := export(t)
			ctx, cut := context.WithCancel(t.Context())
			defer cut()
			p := connect(t, newServer(t, &flaky{Backend: dir, setattr: func(ctx context.Context) error {
				cut()
				select {
				case <-ctx.Done():
				case <-time.After(takes):
				}
				wantError(t, fmt.Sprint("a Setattr that takes ", takes), ctx.Err(), want)
				return ctx.Err()
			}}, trusting), "c").ready()
			open := []raw{p.sequence(true), putRoot, p.createOp(exclusively, "new")}
			p.send(ctx, p.compoundMessage(open...))
			p.alone(proto.OK, open...)
		}
	})
}

func TestCreateIsNotDelayedOnceTheFileExists(t *testing.T) {
	dir, _ := export(t)
	p := connect(t, newServer(t, &flaky{Backend: dir, setattr: fail(syscall.EAGAIN)}, trusting), "c").ready()
	p.do(proto.OK, putRoot, p.createOp(exclusively, "exclusive"))
	var size proto.Bitmap
	size.Add(proto.AttrSize)
	p.do(proto.ErrIO, putRoot, p.createOp(xdr(proto.CreateGuarded, size, []byte(xdr(uint64(5)))), "sized"))
}

func TestCreateOfANameThatComesAndGoes(t *testing.T) {
	dir, _ := export(t, "file")
	p := connect(t, newServer(t, &flaky{Backend: dir, lookup: fail(fs.ErrNotExist)}, trusting), "c").ready()
	p.do(proto.ErrDelay, putRoot, p.createOp(xdr(proto.CreateUnchecked, 0, ""), "file"))
}

func TestAnyFailureOfSyncChangesTheVerifier(t *testing.T) {
	dir, _ := export(t, "file")
	b := &flaky{Backend: dir}
	p := connect(t, newServer(t, b, trusting), "c").ready()
	file := p.at("file")
	for i, failure := range []hook{fail(syscall.ENOMEM), fail(syscall.EROFS), fail(syscall.EFBIG), fail(syscall.EACCES), panics} {
		before := p.writeUnstable(file)
		b.sync = once(failure)
		p.sendAndForget(t.Context(), p.compoundMessage(p.sequence(false), file, commitOp))
		if p.do(proto.OK, file, commitOp).Uint64() == before {
			t.Errorf("the verifier is the same after failure %d", i)
		}
	}
}

func TestPanicInWriteChangesTheVerifier(t *testing.T) {
	dir, _ := export(t, "file")
	b := &flaky{Backend: dir}
	p := connect(t, newServer(t, b, trusting), "c").ready()
	file := p.at("file")
	before := p.writeUnstable(file)
	b.write = panics
	p.sendAndForget(t.Context(), p.compoundMessage(p.sequence(false), file, writeOp(proto.StateID{}, proto.Unstable, "x")))
	if p.do(proto.OK, file, commitOp).Uint64() == before {
		t.Error("the verifier is the same")
	}
}

func TestSyncOutlastsItsConnection(t *testing.T) {
	dir, _ := export(t, "file")
	p := connect(t, newServer(t, &flaky{Backend: dir, sync: context.Context.Err}, trusting), "c").ready()
	file := p.at("file")
	before := p.writeUnstable(file)
	ctx, cut := context.WithCancel(t.Context())
	cut()
	p.send(ctx, p.compoundMessage(p.sequence(false), file, commitOp))
	if p.do(proto.OK, file, commitOp).Uint64() != before {
		t.Error("every client must write again what it has not committed")
	}
}

// A file fails during each Sync of others.
func TestFileThatKeepsFailingDoesNotHoldUpTheRest(t *testing.T) {
	dir, _ := export(t, "sick", "a", "b", "c")
	b := &flaky{Backend: dir}
	srv := newServer(t, b, trusting)
	p, neighbour := connect(t, srv, "c").ready(), connect(t, srv, "neighbour").ready()
	sick := neighbour.at("sick")
	b.sync = func(context.Context) error {
		b.write = once(fail(syscall.EIO))
		neighbour.do(proto.ErrIO, sick, writeOp(proto.StateID{}, proto.Unstable, "x"))
		return nil
	}
	for _, name := range []string{"a", "b", "c"} { // One may share the sick file's hash.
		file := p.at(name)
		if before := p.writeUnstable(file); p.do(proto.OK, file, commitOp).Uint64() == before {
			p.do(proto.OK, file, writeOp(proto.StateID{}, proto.FileSync, "x"))
			neighbour.do(proto.ErrDelay, sick, failsDuringItsSync(b, p, sick))
			return
		}
	}
	t.Error("no COMMIT confirms its WRITE")
}

// failsDuringItsSync returns a stable WRITE, during whose Sync p's WRITE to the file fails.
func failsDuringItsSync(b *flaky, p *peer, file raw) raw {
	b.sync = func(context.Context) error {
		b.write = fail(syscall.EIO)
		p.do(proto.ErrIO, file, writeOp(proto.StateID{}, proto.Unstable, "x"))
		return nil
	}
	return writeOp(proto.StateID{}, proto.FileSync, "x")
}

// Storage may report a loss only once, and to another client's Sync.
func TestCommitWaitsForASyncThatFails(t *testing.T) {
	dir, _ := export(t, "file", "other")
	b := &flaky{Backend: dir}
	srv := newServer(t, b, trusting)
	told, untold := connect(t, srv, "told").ready(), connect(t, srv, "untold").ready()
	file := told.at("file")
	before, replies := untold.writeUnstable(file), make(chan *proto.Decoder, 1)
	b.sync = once(func(context.Context) error {
		untold.do(proto.OK, untold.at("other"), commitOp) // Another file does not wait.
		commit := untold.compoundMessage(untold.sequence(false), file, commitOp)
		go func() {
			_, d := untold.send(t.Context(), commit)
			replies <- d
		}()
		for srv.Commits() < 2 && len(replies) == 0 {
			runtime.Gosched()
		}
		return syscall.EIO
	})
	told.do(proto.ErrIO, file, commitOp)
	if untold.results(proto.OK, <-replies).Uint64() == before || srv.Commits() != 0 {
		t.Errorf("the second COMMIT confirms a lost write, or %d are still counted", srv.Commits())
	}
}

func TestRestartedClientKeepsItsLocksWhileItsWriteRuns(t *testing.T) {
	dir, path := export(t, "file")
	b := &flaky{Backend: dir}
	srv := newServer(t, b, trusting)
	old, other := connect(t, srv, "c").ready(), connect(t, srv, "other").ready()
	file := old.at("file")
	lock := func(p *peer, want uint32) proto.StateID {
		return p.do(want, file, lockOp(proto.LockWrite, false, 0, 3, p.open(proto.OK, file, "o", proto.ShareBoth, 0), "l")).StateID()
	}
	id := lock(old, proto.OK)
	restarted := &peer{t: t, srv: srv, name: "c", boots: 1}
	b.write = once(func(context.Context) error {
		restarted.createSession(proto.ErrDelay, roomy)
		lock(other, proto.ErrDenied)
		return nil
	})
	old.do(proto.OK, file, writeOp(id, proto.Unstable, "old"))

	// The call that ends the old record may be that record's own.
	seq := restarted.exchangeID(proto.OK)
	old.do(proto.OK, xdr(proto.OpCreateSession, restarted.id, seq, 0, roomy, roomy, 0, 0))
	other.do(proto.OK, file, writeOp(lock(other, proto.OK), proto.FileSync, "new"))
	if got, err := os.ReadFile(path + "/file"); string(got) != "newe" {
		t.Errorf("the file has %q, %v", got, err)
	}
}

func TestPanicsLeaveNothingHeld(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		dir, _ := export(t, "file")
		b := &flaky{Backend: dir, access: once(panics), release: panics}
		p := connect(t, newServer(t, b, trusting), "c").ready()
		file := p.at("file")
		p.sendAndForget(t.Context(), p.compoundMessage(p.sequence(false), file, p.openOp("1", proto.ShareRead, 0)))
		p.open(proto.OK, file, "2", proto.ShareRead, 0)
		p.open(proto.OK, file, "3", proto.ShareRead, 0)
		held := b.holds.Load()
		time.Sleep(2 * time.Hour) // A timer drops the client.
		if left := b.holds.Load(); held != 2 || left != 0 {
			t.Errorf("two opens have %d holds, and leave %d", held, left)
		}
	})
}
