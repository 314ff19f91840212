package nfs_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"slices"
	"sync"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

// restartAt returns a server that restarts ahead of the nth operation of a name.
func restartAt(t *testing.T, version, op string, nth int) (r *rig) {
	r = start(t, version, faults{Before: at(op, nth, func() nfstest.Status { r.Restart(); return 0 })})
	return r
}

func TestBlockSize(t *testing.T) {
	for asked, writes := range map[int]int{0: 8, block / 2: 16, 2 * block: 4, 4 * block: 4} {
		r := start(t, "3", faults{})
		must(t, r.mount(t, nfs.Config{BlockSize: asked}).WriteFile(t.Context(), "f", make([]byte, 8*block), 0o644))
		if got := r.Calls("WRITE"); got != writes {
			t.Errorf("block size %d: %d WRITEs, want %d", asked, got, writes)
		}
	}
}

func TestTransfersArePipelined(t *testing.T) {
	const depth = 5
	data := nfstest.Noise(20 * block)
	for name, transfer := range map[string]func(*nfs.File) error{
		"ReadAt":   func(f *nfs.File) error { return errOf(f.ReadAt(make([]byte, len(data)), 0)) },
		"WriteAt":  func(f *nfs.File) error { return errOf(f.WriteAt(data, 0)) },
		"WriteTo":  func(f *nfs.File) error { return errOf(f.WriteTo(io.Discard)) },
		"ReadFrom": func(f *nfs.File) error { return errOf(f.ReadFrom(bytes.NewReader(data))) },
	} {
		t.Run(name, func(t *testing.T) {
			// None of the first calls is answered until all of them have come.
			var together sync.WaitGroup
			together.Add(depth)
			r := start(t, "4.1", faults{Before: func(op string, n int) nfstest.Status {
				if (op == "READ" || op == "WRITE") && n <= depth {
					together.Done()
					together.Wait()
				}
				return 0
			}})
			r.SetFile("f", data)
			f, err := r.mount(t, nfs.Config{Depth: depth}).OpenFile(t.Context(), "f", os.O_RDWR, 0)
			must(t, err)
			must(t, transfer(f))
		})
	}
}

func TestDirectLossIsReportedForGood(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		for _, writeAfter := range []bool{false, true} {
			r := start(t, version, faults{})
			fsys := r.mount(t, nfs.Config{})
			f, left := open(t, fsys, os.O_WRONLY|os.O_CREATE|nfs.Direct), open(t, fsys, os.O_WRONLY|nfs.Direct)
			must(t, errOf(f.Write([]byte("lost"))))
			must(t, errOf(left.Write([]byte("lost"))))
			if r.Restart(); writeAfter { // The first write that can know of the loss fails.
				wantError(t, errOf(f.Write([]byte("kept"))), nfs.ErrDataLost)
			}
			for _, err := range []error{f.Sync(), f.Sync(), f.Close(), fsys.Close()} {
				wantError(t, err, nfs.ErrDataLost)
			}
		}
	})
}

func TestRestartAfterSyncLosesNothing(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		r := start(t, version, faults{})
		f := create(t, r.mount(t, nfs.Config{}))
		must(t, errors.Join(errOf(f.WriteAt([]byte("one "), 0)), f.Sync(), f.Sync()))
		r.Restart()
		must(t, errors.Join(errOf(f.WriteAt([]byte("two"), 4)), f.Close()))
		if r.wantStable(t, "f", []byte("one two")); r.Calls("COMMIT") != 2 {
			t.Errorf("%d COMMITs", r.Calls("COMMIT"))
		}
	})
}

func TestFailedCommitIsOwedStill(t *testing.T) {
	r := start(t, "3", faults{Before: at("COMMIT", 1, func() nfstest.Status { return nfstest.NoSpace })})
	f := create(t, r.mount(t, nfs.Config{}))
	must(t, errOf(f.WriteAt([]byte("data"), 0)))
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	wantError(t, f.WithContext(ended).Sync(), context.Canceled)
	wantError(t, f.Sync(), syscall.ENOSPC)
	must(t, f.Close())
	if r.wantStable(t, "f", []byte("data")); r.Calls("WRITE") != 2 {
		t.Error("the data was not written again, though the server may have dropped it")
	}
}

func TestWritesOutliveARestart(t *testing.T) {
	data := nfstest.Noise(9*block + 10)
	writers := map[string]func(*testing.T, *nfs.FS) error{
		"WriteFile": func(t *testing.T, fsys *nfs.FS) error { return fsys.WriteFile(t.Context(), "f", data, 0o644) },
		"ReadFrom": func(t *testing.T, fsys *nfs.FS) error {
			f, src := create(t, fsys), bytes.NewReader(data)
			must(t, errors.Join(errOf(io.CopyN(io.Discard, src, 5)), errOf(f.Write(data[:5])), f.Sync()))
			n, err := f.ReadFrom(src)
			if end, _ := f.Seek(0, io.SeekCurrent); n != int64(len(data)-5) || end != int64(len(data)) {
				t.Errorf("it counts %d bytes, and ends at %d", n, end)
			}
			return errors.Join(err, f.Close())
		},
		"Write": func(t *testing.T, fsys *nfs.FS) (err error) {
			f := create(t, fsys)
			for piece := range slices.Chunk(data, 1000) {
				err = errors.Join(err, errOf(f.Write(piece)))
			}
			return errors.Join(err, f.Close())
		},
		"WriteAt, each piece over the last": func(t *testing.T, fsys *nfs.FS) (err error) {
			f := create(t, fsys)
			for at := 0; at < len(data); at += block {
				piece := append(slices.Clone(data[at:min(at+block-100, len(data))]), make([]byte, 100)...)
				err = errors.Join(err, errOf(f.WriteAt(piece[:min(block, len(data)-at)], int64(at))))
				err = errors.Join(err, errOf(f.WriteAt(data[at:min(at+block, len(data))], int64(at))))
			}
			return errors.Join(err, f.Close())
		},
		"ReadFrom a pipe": func(t *testing.T, fsys *nfs.FS) error {
			f := create(t, fsys)
			return errors.Join(errOf(f.ReadFrom(iotest.HalfReader(bytes.NewReader(data)))), f.Close())
		},
	}
	eachVersion(t, func(t *testing.T, version string) {
		for name, write := range writers {
			for _, when := range []struct {
				op  string
				nth int
			}{{"WRITE", 3}, {"WRITE", 7}, {"COMMIT", 1}, {"COMMIT", 2}, {"COMMIT", 4}} {
				t.Run(fmt.Sprint(name, when), func(t *testing.T) {
					r := restartAt(t, version, when.op, when.nth)
					must(t, write(t, r.mount(t, nfs.Config{Memory: 16 * block})))
					r.wantStable(t, "f", data)
				})
			}
		}
	})
}

func TestServerThatKeepsRestarting(t *testing.T) {
	data := nfstest.Noise(5 * block)
	for _, lazy := range []bool{false, true} {
		for _, src := range []io.Reader{nil, bytes.NewReader(data), iotest.HalfReader(bytes.NewReader(data))} {
			var r *rig
			r = start(t, "3", faults{Lazy: lazy, Before: func(string, int) nfstest.Status { r.Restart(); return 0 }})
			var err error
			if fsys := r.mount(t, nfs.Config{}); src == nil {
				err = fsys.WriteFile(t.Context(), "f", data, 0o644)
			} else {
				_, err = create(t, fsys).ReadFrom(src)
			}
			if lazy {
				wantError(t, err, nfs.ErrDataLost)
			} else {
				must(t, err)
				r.wantStable(t, "f", data)
			}
		}
	}
}

func TestCountsStopAtTheFirstGap(t *testing.T) {
	data := nfstest.Noise(50 * block)
	eachVersion(t, func(t *testing.T, version string) {
		r := start(t, version, faults{Before: func(op string, n int) nfstest.Status {
			if (op == "READ" || op == "WRITE") && n%9 == 0 {
				return nfstest.IO
			}
			return 0
		}})
		fsys := r.mount(t, nfs.Config{Depth: 4})
		check := func(what string, n int64, err error, got []byte) {
			t.Helper()
			if wantError(t, err, syscall.EIO); n >= int64(len(data)) || !bytes.HasPrefix(got, data[:n]) {
				t.Errorf("%s counts %d bytes that it did not move", what, n)
			}
		}
		for what, write := range map[string]func(*nfs.File) (int64, error){
			"WriteAt":  func(f *nfs.File) (int64, error) { n, err := f.WriteAt(data, 0); return int64(n), err },
			"ReadFrom": func(f *nfs.File) (int64, error) { return f.ReadFrom(bytes.NewReader(data)) },
		} {
			f := create(t, fsys)
			n, err := write(f)
			if closeErr := f.Close(); (closeErr != nil) != (what == "ReadFrom") { // That had accepted more.
				t.Errorf("Close after %s: %v", what, closeErr)
			}
			stored, _ := r.File("f")
			check(what, n, err, stored)
		}
		r.SetFile("f", data)
		f, err := fsys.Open(t.Context(), "f")
		must(t, err)
		buf := make([]byte, len(data))
		n, err := f.ReadAt(buf, 0)
		check("ReadAt", int64(n), err, buf)
		var copied bytes.Buffer
		written, err := f.WriteTo(&copied)
		check("WriteTo", written, err, copied.Bytes())
	})
}

func TestServerThatMovesNothing(t *testing.T) {
	r := start(t, "3", faults{MaxIO: -1})
	fsys := r.mount(t, nfs.Config{})
	wantText(t, fsys.WriteFile(t.Context(), "f", []byte("x"), 0o644), "takes no data")
	r.SetFile("f", []byte("x"))
	wantText(t, errOf(fsys.ReadFile(t.Context(), "f")), "returns no data")
}

func TestErrorsOfTheOtherEndOfACopy(t *testing.T) {
	f := create(t, start(t, "3", faults{}).mount(t, nfs.Config{}))
	const size = 50*block + 1
	n, err := f.ReadFrom(io.MultiReader(bytes.NewReader(nfstest.Noise(size)), iotest.ErrReader(io.ErrUnexpectedEOF)))
	if n != size || err != io.ErrUnexpectedEOF {
		t.Errorf("from a source that fails: %d, %v", n, err)
	}
	r, w := io.Pipe()
	r.Close()
	must(t, errOf(f.Seek(0, io.SeekStart)))
	if n, err := f.WriteTo(w); n != 0 || err != io.ErrClosedPipe {
		t.Errorf("to a destination that fails: %d, %v", n, err)
	}
}

func TestValuesThatCannotBeSent(t *testing.T) {
	fsys := start(t, "3", faults{}).mount(t, nfs.Config{})
	f := create(t, fsys)
	must(t, errOf(f.Seek(math.MaxInt64, io.SeekStart)))
	for _, err := range []error{
		errOf(f.Seek(1, io.SeekCurrent)), errOf(f.Seek(0, 7)), errOf(f.Write([]byte("x"))), errOf(f.ReadFrom(bytes.NewReader([]byte("x")))),
		errOf(f.ReadAt([]byte("xx"), math.MaxInt64-1)), errOf(f.WriteTo(io.Discard)), f.Truncate(-1),
		fsys.Chtimes(t.Context(), "f", time.Time{}, time.Unix(1<<32, 0)), fsys.Chtimes(t.Context(), "f", time.Unix(-1, 0), time.Time{}),
		errOf(fsys.OpenFile(t.Context(), "f", 1<<30, 0)),
	} {
		wantError(t, err, fs.ErrInvalid)
	}
}

// A stuck operation can be cancelled, and so can one that waits its turn behind it.
func TestStuckWrite(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		stuck, release := make(chan struct{}), make(chan struct{})
		r := start(t, version, faults{Before: at("WRITE", 1, func() nfstest.Status { close(stuck); <-release; return 0 })})
		defer close(release)
		f := open(t, r.mount(t, nfs.Config{}), os.O_RDWR|os.O_CREATE|nfs.Direct)
		ctx, cancel := context.WithCancel(t.Context())
		wrote := make(chan error, 1)
		go func() { wrote <- errOf(f.WithContext(ctx).Write(nfstest.Noise(block))) }()
		<-stuck

		must(t, errOf(f.WriteAt([]byte("beside it"), block)))
		soon, stop := context.WithTimeout(t.Context(), time.Millisecond)
		defer stop()
		wantError(t, errOf(f.WithContext(soon).Read(make([]byte, 1))), context.DeadlineExceeded)
		wantError(t, f.WithContext(soon).Close(), context.DeadlineExceeded)
		cancel()
		wantError(t, <-wrote, context.Canceled, xprt.ErrMayHaveRun)
	})
}

// A cannedConn gives the same reply to every call, once it has one, and allocates nothing.
type cannedConn struct {
	nfs.Conn
	canned, latest *xprt.Reply
}

func (c *cannedConn) RoundTrip(ctx context.Context, call *xprt.Call) (*xprt.Reply, error) {
	if c.canned != nil {
		return c.canned, nil
	}
	reply, err := c.Conn.RoundTrip(ctx, call)
	if err == nil && len(call.Sinks)+len(call.Payloads) > 0 {
		c.latest = &xprt.Reply{Msg: bytes.Clone(reply.Msg), Placed: append([][]byte(nil), reply.Placed...)}
	}
	return reply, err
}

func (r *rig) dial(t *testing.T) *xprt.Client {
	client, err := xprt.Dial(t.Context(), r.provider, r.Addr.String(), nil)
	must(t, err)
	t.Cleanup(func() { client.Close() })
	return client
}

func TestOneBlockAllocatesNothing(t *testing.T) {
	if race.Enabled {
		t.Skip("pools drop what they are given under the race detector")
	}
	eachVersion(t, func(t *testing.T, version string) {
		for _, write := range []bool{true, false} {
			r := start(t, version, faults{Eager: true})
			r.SetFile("f", nfstest.Noise(2*block))
			conn := &cannedConn{Conn: r.dial(t)}
			f, err := r.mount(t, nfs.Config{Conn: conn}).OpenFile(t.Context(), "f", os.O_RDWR, 0)
			must(t, err)
			buf, ctx := make([]byte, block), t.Context()
			move := func() {
				if write {
					_, err = f.WithContext(ctx).WriteAt(buf, 0)
				} else {
					_, err = f.WithContext(ctx).ReadAt(buf, 0)
				}
			}
			move()
			conn.canned = conn.latest
			if allocs := testing.AllocsPerRun(100, move); allocs != 0 || err != nil {
				t.Errorf("write %v: %v allocations: %v", write, allocs, err)
			}
		}
	})
}

func TestUnmountReportsACloseThatFailedInTheBackground(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		release := make(chan struct{})
		r := start(t, version, faults{Before: at("WRITE", 1, func() nfstest.Status { <-release; return nfstest.NoSpace })})
		fsys := r.mount(t, nfs.Config{})
		f := create(t, fsys)
		must(t, errOf(f.Write([]byte("data"))))
		ended, cancel := context.WithCancel(t.Context())
		cancel()
		wantError(t, f.WithContext(ended).Close(), context.Canceled)
		close(release)
		wantError(t, fsys.Close(), syscall.ENOSPC)
	})
}

func TestDirectAfterAFailedCommit(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		r := start(t, version, faults{Before: at("COMMIT", 1, func() nfstest.Status { return nfstest.IO })})
		f := open(t, r.mount(t, nfs.Config{}), os.O_WRONLY|os.O_CREATE|nfs.Direct)
		must(t, errOf(f.Write([]byte("data"))))
		wantError(t, f.Sync(), syscall.EIO)
		wantError(t, f.Close(), syscall.EIO)
	})
}

func TestDirectAfterTheCommitOfACancelledAppendFails(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		ctx, cancel := context.WithCancel(t.Context())
		release := make(chan struct{})
		stall := at("WRITE", 2, func() nfstest.Status { cancel(); <-release; return 0 })
		refuse := at("COMMIT", 1, func() nfstest.Status { return nfstest.IO })
		r := start(t, version, faults{Before: func(op string, n int) nfstest.Status { return max(stall(op, n), refuse(op, n)) }})
		f := open(t, r.mount(t, nfs.Config{}), os.O_WRONLY|os.O_CREATE|os.O_APPEND|nfs.Direct)
		must(t, errOf(f.Write([]byte("one\n"))))
		wantError(t, errOf(f.WithContext(ctx).Write([]byte("two\n"))), xprt.ErrMayHaveRun)
		close(release)
		_, _ = f.Write([]byte("three\n")) // It waits for that COMMIT.
		wantError(t, f.Close(), syscall.EIO)
	})
}
