//go:build ibv && cgo && linux

package ibv

// #include "shim.h"
import "C"

import (
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

const removalInterval = time.Second

// A removalWatch lets go of a device that is being removed.
//
// librdmacm keeps a context open for good, and closes a removed device's only
// when it next lists the devices and finds another. Where the driver cannot
// detach its users, as rxe and siw cannot, the removal waits for that. An idle
// process gets no event either. So a timer looks for the device in sysfs, and
// once it has gone, /dev/null takes the place of the context's descriptors.
//
// Its fields are guarded by cm.mu, under which librdmacm opens and closes
// contexts.
type removalWatch struct {
	context        *C.struct_ibv_context // a map key only: it may have been freed
	name           string
	entry          sysfsEntry
	node           unix.Stat_t
	cmdFD, asyncFD int
	announced      bool // the connection manager has told of the removal
	timer          *time.Timer
}

// A sysfsEntry is a device's directory, as it was once found.
type sysfsEntry struct {
	path        string
	self, class os.FileInfo
}

func findEntry(path string) (e sysfsEntry, err error) {
	e.path = path
	if e.class, err = os.Stat(filepath.Dir(path)); err == nil {
		e.self, err = os.Stat(path)
	}
	return e, err
}

// gone reports whether the device has been removed or replaced. A process that
// has lost sight of the same sysfs, as by chroot, cannot tell.
func (e sysfsEntry) gone() bool {
	now, err := findEntry(e.path)
	return os.SameFile(now.class, e.class) && (os.IsNotExist(err) || err == nil && !os.SameFile(now.self, e.self))
}

func (m *manager) watchRemoval(d *device) {
	w := &removalWatch{
		context: d.context,
		name:    d.name,
		cmdFD:   int(d.context.cmd_fd),
		asyncFD: int(d.context.async_fd),
	}
	var err error
	w.entry, err = findEntry(C.GoString(&d.context.device.dev_path[0]))
	// The context of a device that has come back can have the old one's address
	// and descriptors, and in a container its node too. The old watch must not
	// close it.
	for context, old := range m.watches {
		if old.cmdFD != w.cmdFD {
			continue
		}
		if context == w.context && old.isOpen() && (err != nil || os.SameFile(old.entry.self, w.entry.self)) {
			return
		}
		delete(m.watches, context)
	}
	if err != nil || unix.Fstat(w.cmdFD, &w.node) != nil {
		return
	}
	m.watches[d.context] = w
	w.timer = time.AfterFunc(removalInterval, w.check)
}

// isOpen reports whether librdmacm still has the context.
func (w *removalWatch) isOpen() bool {
	var now unix.Stat_t
	return unix.Fstat(w.cmdFD, &now) == nil && now.Dev == w.node.Dev && now.Ino == w.node.Ino
}

func (w *removalWatch) check() {
	gone := w.entry.gone()

	cm.mu.Lock()
	defer cm.mu.Unlock()
	switch {
	case cm.watches[w.context] != w:
	case !w.isOpen():
		delete(cm.watches, w.context)
	case !gone && !w.announced:
		w.timer.Reset(removalInterval)
	case cm.devices[w.context] != nil || cm.destroying > 0:
		go cm.endAll(w.context, removedError(w.name))
		w.timer.Reset(removalInterval / 10)
	case w.letGo() != nil:
		w.timer.Reset(removalInterval)
	default:
		delete(cm.watches, w.context)
	}
}

func (w *removalWatch) letGo() error {
	null, err := unix.Open(os.DevNull, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(null)
	if err := unix.Dup3(null, w.asyncFD, unix.O_CLOEXEC); err != nil {
		return err
	}
	return unix.Dup3(null, w.cmdFD, unix.O_CLOEXEC)
}

func removedError(name string) error { return fmt.Errorf("ibv: %s was removed", name) }
