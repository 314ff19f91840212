package nfs_test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/xprtrdma/xprtrdma/internal/testkit/fakedns"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

// cancelStuck starts a change, and cancels it once the server has stuck at the first
// operation of a name. release lets the server go on.
func cancelStuck(t *testing.T, version, op string, change func(context.Context, *nfs.FS) error) (r *rig, fsys *nfs.FS, release func()) {
	stuck, released := make(chan struct{}), make(chan struct{})
	r = start(t, version, faults{Before: at(op, 1, func() nfstest.Status { close(stuck); <-released; return 0 })})
	r.SetFile("f", []byte("old"))
	r.SetFile("g", []byte("other"))
	fsys = r.mount(t, nfs.Config{})
	ctx, cancel := context.WithCancel(t.Context())
	go func() { <-stuck; cancel() }()
	wantError(t, change(ctx, fsys), context.Canceled, xprt.ErrMayHaveRun)
	return r, fsys, func() { close(released) }
}

func writeAt(ctx context.Context, fsys *nfs.FS, text string, offset int64) error {
	f, err := fsys.OpenFile(ctx, "f", os.O_WRONLY|os.O_SYNC, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	return errOf(f.WithContext(ctx).WriteAt([]byte(text), offset))
}

func TestCancelledChangeDoesNotOvertake(t *testing.T) {
	eachVersionAndTransport(t, func(t *testing.T, version string) {
		for op, change := range map[string]func(context.Context, *nfs.FS) error{
			"WRITE":   func(ctx context.Context, fsys *nfs.FS) error { return writeAt(ctx, fsys, "cancelled", 0) },
			"SETATTR": func(ctx context.Context, fsys *nfs.FS) error { return fsys.Truncate(ctx, "f", 1) },
			"REMOVE":  func(ctx context.Context, fsys *nfs.FS) error { return fsys.Remove(ctx, "f") },
			"RENAME":  func(ctx context.Context, fsys *nfs.FS) error { return fsys.Rename(ctx, "g", "f") },
		} {
			t.Run(op, func(t *testing.T) {
				r, fsys, release := cancelStuck(t, version, op, change)
				must(t, fsys.WriteFile(t.Context(), "unrelated", []byte("data"), 0o644))
				wrote := make(chan error, 1)
				go func() { wrote <- fsys.WriteFile(t.Context(), "f", []byte("new"), 0o644) }()
				select {
				case err := <-wrote:
					t.Errorf("a write went ahead of the cancelled change: %v", err)
					wrote <- err
				case <-time.After(20 * time.Millisecond):
				}
				release()
				must(t, <-wrote)
				r.wantStable(t, "f", []byte("new"))
			})
		}
	})
}

func TestCancelledWriteHoldsUpOnlyItsOwnBytes(t *testing.T) {
	_, fsys, release := cancelStuck(t, "4.1", "WRITE", func(ctx context.Context, fsys *nfs.FS) error { return writeAt(ctx, fsys, "1234", 4) })
	defer release()
	must(t, writeAt(t.Context(), fsys, "0123", 0))
	must(t, writeAt(t.Context(), fsys, "89", 8))
	must(t, errOf(fsys.ReadFile(t.Context(), "f")))
	soon, stop := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer stop()
	wantError(t, writeAt(soon, fsys, "78", 7), context.DeadlineExceeded)
}

// wantWait checks that an operation does not return until release has been called.
func wantWait(t *testing.T, release func(), op func() error) {
	t.Helper()
	done := make(chan error, 1)
	go func() { done <- op() }()
	select {
	case err := <-done:
		release()
		t.Fatalf("it went ahead of the change in doubt: %v", err)
	case <-time.After(30 * time.Millisecond):
	}
	release()
	must(t, <-done)
}

func TestUnmountWaitsForACancelledChange(t *testing.T) {
	eachVersionAndTransport(t, func(t *testing.T, version string) {
		r, fsys, release := cancelStuck(t, version, "RENAME", func(ctx context.Context, fsys *nfs.FS) error { return fsys.Rename(ctx, "g", "f") })
		wantWait(t, release, fsys.Close)
		r.wantStable(t, "f", []byte("other"))
	})
}

// The repeat of a WRITE is answered while the first sending is still running.
func TestResentChangeStaysInDoubt(t *testing.T) {
	for _, version := range []string{"3", "3 over TCP"} {
		var r *rig
		release := make(chan struct{})
		r = start(t, version, faults{NoCache: true, Before: at("WRITE", 1, func() nfstest.Status { r.Cut(); <-release; return 0 })})
		r.SetFile("f", nil)
		fsys := r.mount(t, nfs.Config{DoubtTime: time.Hour})
		must(t, writeAt(t.Context(), fsys, "old", 0))
		must(t, writeAt(t.Context(), fsys, "beside", 3))
		soon, stop := context.WithTimeout(t.Context(), 30*time.Millisecond)
		wantError(t, writeAt(soon, fsys, "new", 0), context.DeadlineExceeded)
		wantText(t, fsys.Unmount(soon), "an earlier change")
		stop()
		close(release)
	}
}

// Cancelled WRITEs hold every credit, for longer than the transport would keep such
// a connection if nobody wanted to know their end.
func TestCancelledWritesOutlastAStall(t *testing.T) {
	t.Parallel()
	for _, version := range []string{"3", "3 over TCP"} {
		t.Run(version, func(t *testing.T) { testCancelledWritesOutlastAStall(t, version) })
	}
}

func testCancelledWritesOutlastAStall(t *testing.T, version string) {
	t.Parallel()
	const writes = 64
	var stuck sync.WaitGroup
	stuck.Add(writes)
	release := make(chan struct{})
	r := start(t, version, faults{NoCache: true, Before: func(op string, n int) nfstest.Status {
		if op == "WRITE" && n <= writes {
			stuck.Done()
			<-release
		}
		return 0
	}})
	cfg := nfs.Config{DoubtTime: time.Hour}
	cfg.Transport.Credits = writes
	fsys := r.mount(t, cfg)
	f, err := fsys.OpenFile(t.Context(), "f", os.O_WRONLY|os.O_CREATE|os.O_SYNC, 0o644)
	must(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	var cancelled sync.WaitGroup
	for i := range int64(writes) {
		cancelled.Go(func() { wantError(t, errOf(f.WithContext(ctx).WriteAt([]byte("x"), i)), xprt.ErrMayHaveRun) })
	}
	stuck.Wait()
	cancel()
	cancelled.Wait()
	time.AfterFunc(2500*time.Millisecond, func() { close(release) })
	must(t, fsys.WriteFile(t.Context(), "f", []byte("new"), 0o644))
	must(t, fsys.Close())
	r.wantStable(t, "f", []byte("new"))
}

// loseReply returns a server that cuts its connections in place of the first reply
// to an operation, and then calls meanwhile.
func loseReply(t *testing.T, version, op string, f faults, meanwhile func(*rig)) (r *rig) {
	f.After = func(got string, n int) {
		if got == op && n == 1 {
			meanwhile(r)
			r.Cut()
		}
	}
	r = start(t, version, f)
	return r
}

func TestLostReplyToARename(t *testing.T) {
	eachVersionAndTransport(t, func(t *testing.T, version string) {
		r := loseReply(t, version, "RENAME", faults{}, func(r *rig) { r.SetFile("log", nil) })
		r.SetFile("log", []byte("records"))
		must(t, r.mount(t, nfs.Config{}).Rename(t.Context(), "log", "log.1"))
		r.wantStable(t, "log.1", []byte("records"))
	})
}

// The server has no reply cache, and restarts too, so the repeat runs.
func TestRepeatThatRuns(t *testing.T) {
	eachVersionAndTransport(t, func(t *testing.T, version string) {
		mount := func(op string) *nfs.FS {
			r := loseReply(t, version, op, faults{NoCache: true}, func(r *rig) { r.Restart() })
			r.SetFile("f", nil)
			return r.mount(t, nfs.Config{})
		}
		ctx, mkdir := t.Context(), map[byte]string{'3': "MKDIR", '4': "MAKE"}[version[0]]
		wantError(t, mount("REMOVE").Remove(ctx, "f"), xprt.ErrMayHaveRun)
		wantError(t, mount("RENAME").Rename(ctx, "f", "g"), xprt.ErrMayHaveRun)
		wantError(t, mount("LINK").Link(ctx, "f", "g"), xprt.ErrMayHaveRun)
		wantError(t, mount(mkdir).Mkdir(ctx, "d", 0o755), xprt.ErrMayHaveRun)

		f, err := mount("CREATE").OpenFile(ctx, "lock", os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o604)
		must(t, err)
		info, err := f.Stat()
		if must(t, err); info.Mode() != 0o604 || time.Since(nfs.AttrOf(info).AccessTime).Abs() > time.Hour {
			t.Errorf("the new file is %v, and was last read at %v", info, nfs.AttrOf(info).AccessTime)
		}
	})
}

func TestAppendsOfOneMountTakeTurns(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		r := start(t, version, faults{})
		fsys := r.mount(t, nfs.Config{})
		var g errgroup.Group
		for range 4 {
			g.Go(func() error {
				f, err := fsys.OpenFile(t.Context(), "log", os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
				if err != nil {
					return err
				}
				for i := 0; i < 250 && err == nil; i++ {
					_, err = fmt.Fprintln(f, "line")
				}
				return errors.Join(err, f.Close())
			})
		}
		must(t, g.Wait())
		r.wantStable(t, "log", []byte(strings.Repeat("line\n", 1000)))
	})
}

func TestArchiveHasTheOwner(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		r := start(t, version, faults{})
		r.SetFile("f", nil)
		fsys := r.mount(t, nfs.Config{})
		must(t, fsys.Chmod(t.Context(), "f", fs.ModeSetuid|0o755))
		var archive bytes.Buffer
		must(t, tar.NewWriter(&archive).AddFS(fsys.FS(t.Context())))
		h, err := tar.NewReader(&archive).Next()
		if must(t, err); h.Uid != nfstest.UID || h.Gid != nfstest.GID || h.Mode != 0o4755 {
			t.Errorf("%+v", h)
		}
	})
}

func TestNoChangeLandsLate(t *testing.T) {
	t.Parallel()
	for _, noCache := range []bool{true, false} {
		eachVersionAndTransport(t, func(t *testing.T, version string) {
			if version[0] == '4' && !noCache {
				t.Skip("version 4.1 has no use for a reply cache")
			}
			t.Parallel()
			d := &nfstest.Disorder{Seed: 1, Mounts: 8, Files: 6, Writes: 6}
			r := start(t, version, faults{NoCache: noCache, Before: d.Before})
			d.Run(t, r.Server, func() (*nfs.FS, error) {
				return r.tryMount(t, nfstest.Export, nfs.Config{DoubtTime: nfstest.DisorderDoubt})
			})
		})
	}
}

func TestAppendAfterACancelledChange(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		r, fsys, release := cancelStuck(t, version, "WRITE", func(ctx context.Context, fsys *nfs.FS) error {
			return errOf(open(t, fsys, os.O_WRONLY|os.O_SYNC).WithContext(ctx).WriteAt([]byte(" cancelled"), 3))
		})
		f, err := fsys.OpenFile(t.Context(), "f", os.O_WRONLY|os.O_APPEND, 0)
		must(t, err)
		time.AfterFunc(20*time.Millisecond, release)
		must(t, errOf(f.Write([]byte(" last"))))
		must(t, f.Close())
		r.wantStable(t, "f", []byte("old cancelled last"))
	})
}

// The name gives the server's address once, and from then on one where nothing listens.
func TestMountStaysWithItsServer(t *testing.T) {
	eachVersionAndTransport(t, func(t *testing.T, version string) {
		nodes := [2]netip.Addr{netip.MustParseAddr("127.0.0.1"), netip.MustParseAddr("127.0.0.2")}
		fakedns.Answer(t, func(n int) netip.Addr { return nodes[min(n, 1)] })
		version, tcp := strings.CutSuffix(version, " over TCP")
		p := iwarp.New(nil)
		s := nfstest.Start(t, p, nodes[0], faults{})
		url := s.URL(nfstest.Export, version)
		if tcp {
			url = s.TCPURL(nfstest.Export, version)
		}
		fsys, err := nfs.Mount(t.Context(), strings.Replace(url, "127.0.0.1", "filer.test.", 1), &nfs.Config{Provider: p, DoubtTime: time.Millisecond})
		must(t, err)
		defer fsys.Close()
		for _, name := range []string{"a", "b", "c"} {
			s.Cut()
			must(t, fsys.WriteFile(t.Context(), name, []byte(name), 0o644))
			if got, _ := s.File(name); string(got) != name {
				t.Errorf("the server has %q in %s", got, name)
			}
		}
	})
}

// The size that the append is told is from before the Sync wrote the lost data again.
func TestAppendBesideASyncAfterARestart(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		var armed atomic.Bool
		asked, synced := make(chan struct{}), make(chan struct{})
		r := start(t, version, faults{After: func(op string, _ int) {
			if op == "GETATTR" && armed.Swap(false) {
				close(asked)
				<-synced
			}
		}})
		f := open(t, r.mount(t, nfs.Config{}), os.O_WRONLY|os.O_CREATE|os.O_APPEND)
		must(t, errOf(f.Write([]byte("first\n"))))
		r.Restart()
		armed.Store(true)
		wrote := make(chan error)
		go func() { wrote <- errOf(f.Write([]byte("later\n"))) }()
		<-asked
		err := f.Sync()
		close(synced)
		must(t, err)
		must(t, <-wrote)
		must(t, f.Close())
		r.wantStable(t, "f", []byte("first\nlater\n"))
	})
}

// The cancelled append's bytes are not kept, so a restart could leave a hole in their place.
func TestAppendBehindACancelledOne(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		for _, reopen := range []bool{false, true} {
			ctx, cancel := context.WithCancel(t.Context())
			release := make(chan struct{})
			r := start(t, version, faults{Before: at("WRITE", 2, func() nfstest.Status { cancel(); <-release; return 0 })})
			fsys := r.mount(t, nfs.Config{})
			f := open(t, fsys, os.O_WRONLY|os.O_CREATE|os.O_APPEND)
			must(t, errOf(f.Write([]byte("one\n"))))
			must(t, f.Sync())
			wantError(t, errOf(f.WithContext(ctx).Write([]byte("two\n"))), xprt.ErrMayHaveRun)
			if close(release); reopen {
				must(t, f.Close())
				f = open(t, fsys, os.O_WRONLY|os.O_APPEND)
			}
			must(t, errOf(f.Write([]byte("three\n"))))
			r.Restart()
			must(t, f.Close())
			r.wantStable(t, "f", []byte("one\ntwo\nthree\n"))
		}
	})
}

func TestCancelledWriteDoesNotOutliveItsLock(t *testing.T) {
	for name, letIn := range map[string]func(*nfs.File) error{
		"Unlock":        func(f *nfs.File) error { return f.Unlock(nfs.Lock{}) },
		"a shared lock": func(f *nfs.File) error { return f.Lock(nfs.Lock{Shared: true}) },
		"Close":         (*nfs.File).Close,
	} {
		t.Run(name, func(t *testing.T) {
			var f *nfs.File
			_, _, release := cancelStuck(t, "4.1", "WRITE", func(ctx context.Context, fsys *nfs.FS) error {
				f = open(t, fsys, os.O_RDWR)
				must(t, f.Lock(nfs.Lock{}))
				return errOf(f.WithContext(ctx).WriteAt([]byte("cancelled"), 0))
			})
			wantWait(t, release, func() error { return letIn(f) })
		})
	}
}
