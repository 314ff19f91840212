package nfs3_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/internal/nfs3"
	"github.com/xprtrdma/xprtrdma/internal/nfs3/nfs3test"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const block = nfs3test.BlockSize

var (
	localhost = netip.MustParseAddr("127.0.0.1")
	root      = nfs3.Handle("/")
)

func start(t *testing.T, faults nfs3test.Faults) (*nfs3test.Server, *nfs3.Client) {
	t.Helper()
	p := memlink.New()
	s := nfs3test.Start(t, p, localhost, faults)
	conn, err := xprt.Dial(t.Context(), p, s.Addr.String(), nil)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return s, nfs3.NewClient(conn, nil, time.Minute)
}

func random(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n)}).Read(b)
	return b
}

func put(ctx context.Context, c *nfs3.Client, cp *nfs3.Copy, src io.Reader) error {
	file, err := c.Create(ctx, root, "f", 0o644)
	if err != nil {
		return err
	}
	return cp.Put(ctx, c, file, src)
}

func get(ctx context.Context, c *nfs3.Client, dst io.Writer) error {
	attr, err := c.StatRegular(ctx, nfs3.Handle("f"))
	if err != nil {
		return err
	}
	return new(nfs3.Copy).Get(ctx, c, nfs3.Handle("f"), attr, dst)
}

func wantStored(t *testing.T, s *nfs3test.Server, want []byte) {
	t.Helper()
	if got, _ := s.File("f"); !bytes.Equal(got, want) {
		t.Errorf("the server has committed %d bytes that are not the %d put", len(got), len(want))
	}
}

// at returns a fault that runs f ahead of the nth call of a procedure.
func at(procedure uint32, nth int, f func() nfs3.Status) func(uint32, int) nfs3.Status {
	return func(p uint32, n int) nfs3.Status {
		if p == procedure && n == nth {
			return f()
		}
		return 0
	}
}

func failWith(s nfs3.Status) func() nfs3.Status { return func() nfs3.Status { return s } }

func TestCopyBothWays(t *testing.T) {
	for name, faults := range map[string]nfs3test.Faults{
		"plain":           {},
		"short":           {MaxIO: 5001},
		"short and small": {MaxIO: 999},
		"terse CREATE":    {Terse: true},
		"try later":       {Before: at(nfs3.ProcWrite, 3, failWith(nfs3.ErrJukebox))},
	} {
		t.Run(name, func(t *testing.T) {
			s, c := start(t, faults)
			for _, size := range []int{40*block + 1, 0, 1, block - 1, block, block + 1, 4 * block, 4097} {
				data, cp := random(size), &nfs3.Copy{Window: 4 * block}
				if err := put(t.Context(), c, cp, bytes.NewReader(data)); err != nil || cp.Done.Load() != int64(size) {
					t.Fatalf("put of %d bytes counted %d: %v", size, cp.Done.Load(), err)
				}
				wantStored(t, s, data)
				var got bytes.Buffer
				if err := get(t.Context(), c, &got); err != nil || !bytes.Equal(got.Bytes(), data) {
					t.Fatalf("get of %d bytes gave %d: %v", size, got.Len(), err)
				}
			}
		})
	}
}

func TestBlockSizeComesFromFSInfo(t *testing.T) {
	for asked, writes := range map[int]int{0: 8, block / 2: 16, 2 * block: 4, 4 * block: 8} {
		s, c := start(t, nfs3test.Faults{})
		if err := put(t.Context(), c, &nfs3.Copy{BlockSize: asked}, bytes.NewReader(random(8*block))); err != nil {
			t.Fatal(err)
		}
		if got := s.Calls(nfs3.ProcWrite); got != writes {
			t.Errorf("block size %d: %d WRITEs, want %d", asked, got, writes)
		}
	}
}

func TestPutWritesAgainAfterARestart(t *testing.T) {
	for _, tc := range []struct {
		procedure uint32
		nth       int
		rewritten int64
	}{
		{nfs3.ProcWrite, 1, 0}, // nothing was lost
		{nfs3.ProcWrite, 2, 4 * block},
		{nfs3.ProcWrite, 7, 4 * block},
		{nfs3.ProcCommit, 1, 4 * block},
		{nfs3.ProcCommit, 3, block + 5},
	} {
		t.Run(fmt.Sprint(tc), func(t *testing.T) {
			var s *nfs3test.Server
			s, c := start(t, nfs3test.Faults{Before: at(tc.procedure, tc.nth, func() nfs3.Status { s.Restart(); return 0 })})
			data, cp := random(9*block+10), &nfs3.Copy{Window: 4 * block}
			src := bytes.NewReader(data)
			_, _ = src.Seek(5, io.SeekStart)
			if err := put(t.Context(), c, cp, src); err != nil || cp.Rewritten != tc.rewritten || cp.Done.Load() != int64(len(data)-5) {
				t.Errorf("%d bytes done, %d written again: %v", cp.Done.Load(), cp.Rewritten, err)
			}
			wantStored(t, s, data[5:])
		})
	}
}

func TestPutToAServerThatKeepsRestarting(t *testing.T) {
	data := random(5 * block)
	for _, lazy := range []bool{false, true} {
		for _, src := range []io.Reader{bytes.NewReader(data), iotest.HalfReader(bytes.NewReader(data))} {
			var s *nfs3test.Server
			s, c := start(t, nfs3test.Faults{Lazy: lazy, Before: func(uint32, int) nfs3.Status { s.Restart(); return 0 }})
			err := put(t.Context(), c, new(nfs3.Copy), src)
			if lazy != (err != nil) {
				t.Errorf("from a %T, with stable writes ignored %v: %v", src, lazy, err)
			}
			if err == nil {
				wantStored(t, s, data)
			}
		}
	}
}

func TestCopyErrors(t *testing.T) {
	data := random(50 * block)
	for _, tc := range []struct {
		faults   nfs3test.Faults
		put, get string
	}{
		{nfs3test.Faults{Before: at(nfs3.ProcWrite, 9, failWith(nfs3.ErrNoSpace))}, "NFS3ERR_NOSPC", ""},
		{nfs3test.Faults{Before: at(nfs3.ProcCommit, 1, failWith(nfs3.ErrIO))}, "COMMIT: input/output error", ""},
		{nfs3test.Faults{Before: at(nfs3.ProcRead, 9, failWith(nfs3.ErrStale))}, "", "NFS3ERR_STALE"},
		{nfs3test.Faults{MaxIO: -1}, "takes no data", "returns no data"},
	} {
		_, c := start(t, tc.faults)
		putErr := put(t.Context(), c, new(nfs3.Copy), bytes.NewReader(data))
		s, c := start(t, tc.faults) // the WRITEs that a failed put cancels may still run on its server
		s.SetFile("f", data)
		getErr := get(t.Context(), c, io.Discard)
		for _, got := range []struct {
			err  error
			want string
		}{{putErr, tc.put}, {getErr, tc.get}} {
			if (got.err == nil) != (got.want == "") || !strings.Contains(fmt.Sprint(got.err), got.want) {
				t.Errorf("got %v, want %q", got.err, got.want)
			}
		}
	}
}

func TestLocalErrors(t *testing.T) {
	_, c := start(t, nfs3test.Faults{})
	src := io.MultiReader(bytes.NewReader(random(3*block+1)), iotest.ErrReader(io.ErrUnexpectedEOF))
	if err := put(t.Context(), c, new(nfs3.Copy), src); !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("put from a source that fails: %v", err)
	}
	s, c := start(t, nfs3test.Faults{})
	s.SetFile("f", random(50*block))
	r, w := io.Pipe()
	r.Close()
	if err := get(t.Context(), c, w); !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("get to a destination that fails: %v", err)
	}
}

func TestGetNoticesAChange(t *testing.T) {
	for _, size := range []int{block, 50 * block, 51 * block} {
		var s *nfs3test.Server
		s, c := start(t, nfs3test.Faults{Before: at(nfs3.ProcRead, 5, func() nfs3.Status { s.SetFile("f", make([]byte, size)); return 0 })})
		s.SetFile("f", random(50*block))
		if err := get(t.Context(), c, io.Discard); !errors.Is(err, nfs3.ErrChanged) {
			t.Errorf("replaced by %d bytes: %v", size, err)
		}
	}
}

func TestReadDirPlus(t *testing.T) {
	s, c := start(t, nfs3test.Faults{})
	const files = 1500
	for i := range files {
		s.SetFile(fmt.Sprintf("f%04d", i), nil)
	}
	entries, err := c.ReadDirPlus(t.Context(), root, 64<<10)
	if err != nil || len(entries) != files || s.Calls(nfs3.ProcReadDirPlus) != 2 {
		t.Fatalf("%d entries in %d calls: %v", len(entries), s.Calls(nfs3.ProcReadDirPlus), err)
	}
	for i, e := range entries {
		if e.Name != fmt.Sprintf("f%04d", i) {
			t.Fatalf("entry %d is %q", i, e.Name)
		}
	}
	if _, err := c.ReadDirPlus(t.Context(), root, 8); err == nil {
		t.Error("a listing that makes no progress did not fail")
	}
}
