package nfstest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

// A Disorder looks for changes that land late or twice. Its server runs changes side
// by side, some of them slowly, while connections are cut and calls are cancelled, and
// one mount follows another. In the end each byte must be that of the last write that
// returned nil, or of a later one that returned an error.
type Disorder struct {
	Seed                  uint64
	Mounts, Files, Writes int // the last for each file in each mount

	server  atomic.Pointer[Server]
	running sync.RWMutex // is held for reading by each slow change
}

const (
	// slowest is the longest that a change takes. DisorderDoubt is the Config.DoubtTime
	// that covers it with room to spare.
	slowest       = 30 * time.Millisecond
	DisorderDoubt = 300 * time.Millisecond

	disorderSize = 64 // bytes in a file
)

// Before is the server's [Faults.Before].
func (d *Disorder) Before(op string, n int) Status {
	if !slices.Contains([]string{"WRITE", "CREATE", "REMOVE", "RENAME", "SETATTR"}, op) {
		return 0
	}
	random := rand.New(rand.NewPCG(d.Seed, uint64(n*len(op))))
	if random.IntN(6) != 0 {
		return 0
	}
	d.running.RLock()
	defer d.running.RUnlock()
	began := time.Now()
	time.Sleep(time.Duration(random.Int64N(int64(slowest / 2))))
	if random.IntN(4) == 0 {
		d.server.Load().Cut()
	}
	time.Sleep(time.Duration(random.Int64N(int64(slowest / 2))))
	if time.Since(began) > 2*slowest {
		return Delay // A loaded machine must not make it slower than the client has been told.
	}
	return 0
}

// Run needs a server that has d.Before, and a function that mounts its export.
func (d *Disorder) Run(t *testing.T, s *Server, mount func() (*nfs.FS, error)) {
	d.server.Store(s)
	files := make([]*history, d.Files)
	for i := range files {
		files[i] = &history{name: fmt.Sprint("f", i), rand: rand.New(rand.NewPCG(d.Seed, uint64(i)))}
		files[i].note(0, disorderSize, nil)
		s.SetFile(files[i].name, make([]byte, disorderSize))
	}
	for range d.Mounts {
		fsys, err := mount()
		Must(t, err)
		var writers sync.WaitGroup
		for _, h := range files {
			writers.Go(func() {
				for range d.Writes {
					h.step(t, fsys)
				}
			})
		}
		writers.Wait()
		Must(t, fsys.Close())
	}
	d.running.Lock()
	defer d.running.Unlock()
	for _, h := range files {
		data, _ := s.File(h.name)
		h.check(t, data)
	}
}

// A history knows what each byte of one file may be.
type history struct {
	name    string
	rand    *rand.Rand
	value   byte // of the latest write
	allowed [disorderSize][]byte
}

// note takes the outcome of writing the latest value to some bytes.
func (h *history) note(start, end int, err error) {
	for i := start; i < end; i++ {
		if err == nil {
			h.allowed[i] = nil
		}
		h.allowed[i] = append(h.allowed[i], h.value)
	}
}

func (h *history) check(t *testing.T, data []byte) {
	if len(data) != disorderSize {
		t.Errorf("%s has %d bytes", h.name, len(data))
		return
	}
	for i, b := range data {
		if !slices.Contains(h.allowed[i], b) {
			t.Errorf("byte %d of %s is from write %d, and may be only from %v", i, h.name, b, h.allowed[i])
			return
		}
	}
}

// step changes the file in place or by a rename, perhaps with a deadline that falls
// inside the change, and at times reads it back.
func (h *history) step(t *testing.T, fsys *nfs.FS) {
	ctx := t.Context()
	if h.rand.IntN(2) == 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Duration(h.rand.Int64N(int64(slowest/4))))
		defer cancel()
	}
	h.value++
	start, end := 0, disorderSize
	var err error
	if h.rand.IntN(4) == 0 {
		err = h.replace(ctx, t, fsys)
	} else {
		start = h.rand.IntN(disorderSize / 2)
		end -= h.rand.IntN(disorderSize / 2)
		err = h.overwrite(ctx, t, fsys, start, end)
	}
	h.note(start, end, err)
	if err != nil && !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, xprt.ErrMayHaveRun) {
		t.Errorf("write %d: %v", h.value, err)
	}
	data, err := fsys.ReadFile(t.Context(), h.name)
	if err != nil {
		t.Errorf("after write %d: %v", h.value, err)
		return
	}
	h.check(t, data)
}

func (h *history) overwrite(ctx context.Context, t *testing.T, fsys *nfs.FS, start, end int) error {
	f, err := fsys.OpenFile(t.Context(), h.name, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = f.WithContext(ctx).WriteAt(bytes.Repeat([]byte{h.value}, end-start), int64(start))
	return errors.Join(err, f.Close())
}

// replace reuses one temporary name, so a Remove or Rename that runs late does harm.
func (h *history) replace(ctx context.Context, t *testing.T, fsys *nfs.FS) error {
	temp := h.name + ".new"
	if err := fsys.Remove(ctx, temp); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := fsys.WriteFile(t.Context(), temp, bytes.Repeat([]byte{h.value}, disorderSize), 0o644); err != nil {
		return err
	}
	return fsys.Rename(ctx, temp, h.name)
}
