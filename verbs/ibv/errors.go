//go:build ibv && cgo && linux

package ibv

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// errNoReason stands for the errno that a driver has left unset.
var errNoReason error = noReason{}

type noReason struct{}

func (noReason) Error() string { return "the driver refused and gave no reason" }

func (noReason) Unwrap() error { return syscall.EIO }

// stepError names the step that failed. err is the errno of a C call, which
// some drivers leave unset.
func stepError(step string, err error) error {
	if err == nil {
		err = errNoReason
	}
	if errors.Is(err, syscall.EMFILE) {
		return fmt.Errorf("ibv: %s: %w (raise ulimit -n)", step, err)
	}
	return fmt.Errorf("ibv: %s: %w", step, err)
}

// errnoOf converts what a verb returns.
func errnoOf[T ~int32](rc T) error {
	if rc == 0 {
		return nil
	}
	return syscall.Errno(max(rc, -rc))
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", verbs.ErrInvalidRequest, fmt.Sprintf(format, args...))
}

// noDevice returns an error that matches ErrNoDevice. If the host is not set up
// for RDMA, it says so. Otherwise it goes on with the words given.
func noDevice(format string, args ...any) error {
	if err := checkHost("/"); err != nil {
		return err
	}
	return fmt.Errorf("ibv: %w %s", ErrNoDevice, fmt.Sprintf(format, args...))
}

// checkHost looks, under root, for what keeps a process from every device.
func checkHost(root string) error {
	if found, _ := os.ReadDir(filepath.Join(root, "sys/class/infiniband")); len(found) == 0 {
		return fmt.Errorf("ibv: %w on this host: load the card's driver, or use the iwarp or roce provider", ErrNoDevice)
	}
	dir := filepath.Join(root, "dev/infiniband")
	nodes, _ := filepath.Glob(filepath.Join(dir, "uverbs*"))
	if len(nodes) == 0 {
		nodes = []string{filepath.Join(dir, "uverbs0")}
	}
	var problem error
	for _, node := range nodes {
		if problem = checkNode(node, "ib_uverbs"); problem == nil {
			problem = checkNode(filepath.Join(dir, "rdma_cm"), "rdma_ucm")
			break
		}
	}
	if problem != nil {
		return fmt.Errorf("ibv: %w can be opened: %w", ErrNoDevice, problem)
	}
	return nil
}

func checkNode(path, module string) error {
	switch err := unix.Access(path, unix.R_OK|unix.W_OK); {
	case err == nil:
		return nil
	case errors.Is(err, syscall.ENOENT):
		return fmt.Errorf("%s is missing: run modprobe %s, and give a container --device /dev/infiniband", path, module)
	default:
		return fmt.Errorf("%s: %w: let this user read and write it, and give a container --device /dev/infiniband", path, err)
	}
}

// A memlockError says that a step needed more locked memory than is allowed.
type memlockError struct {
	step              string
	size, held, limit uint64
	err               error
}

func (e *memlockError) Error() string {
	return fmt.Sprintf("ibv: %s: %v: the memlock limit is %d KiB and at least %d KiB are needed; "+
		"raise it with ulimit -l, LimitMEMLOCK= in systemd or --ulimit memlock= in Docker",
		e.step, e.err, e.limit>>10, (e.held+e.size)>>10)
}

func (e *memlockError) Unwrap() error { return e.err }

// lockError is stepError for a step that locks size bytes.
func lockError(step string, size int, err error) error {
	limit := memlock.limit.Load()
	if !outOfMemlock(err) || limit == math.MaxInt64 {
		return stepError(step, err)
	}
	return &memlockError{step: step, size: uint64(size), held: uint64(memlock.locked.Load()), limit: uint64(limit), err: err}
}

// outOfMemlock reports whether err is one that RLIMIT_MEMLOCK causes.
func outOfMemlock(err error) bool {
	return errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EPERM)
}
