//go:build ibv && cgo && linux

package ibv

// #include "shim.h"
import "C"

import (
	"fmt"
	"os"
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
	name, path     string
	entry          os.FileInfo
	node           unix.Stat_t
	cmdFD, asyncFD int
	announced      bool // the connection manager has told of the removal
	timer          *time.Timer
}

func (m *manager) watchRemoval(d *device) {
	if w := m.watches[d.context]; w != nil && w.isOpen() {
		return
	}
	w := &removalWatch{
		context: d.context,
		name:    d.name,
		path:    C.GoString(&d.context.device.dev_path[0]),
		cmdFD:   int(d.context.cmd_fd),
		asyncFD: int(d.context.async_fd),
	}
	var err error
	if w.entry, err = os.Stat(w.path); err != nil || unix.Fstat(w.cmdFD, &w.node) != nil {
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
	entry, err := os.Stat(w.path)
	gone := os.IsNotExist(err) || err == nil && !os.SameFile(entry, w.entry)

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
