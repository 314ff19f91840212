package nfsd

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"hash"
	"sync"

	"golang.org/x/sys/unix"
)

// A Dir's handle is stored data, so this format must stay readable:
//
//	1 byte    its version, which is 1
//	8 bytes   the inode number
//	1 byte    the type of the kernel's handle, or 0 if the file system has none
//	the rest  the kernel's handle, or else the time of the file's birth
//	8 bytes   the start of an HMAC-SHA256, of the root's handle up to here and then this one's
//
// The middle tells a file from a later one with the same number.
const (
	dirHandleVersion = 1
	dirHandleHead    = 10
	dirHandleTag     = 8
	minDirHandle     = dirHandleHead + dirHandleTag

	// atHandleFID asks for a handle that only identifies a file, since Linux 6.5.
	atHandleFID = 0x200
)

func inoOf(h Handle) uint64 { return binary.BigEndian.Uint64([]byte(h[1:9])) }

func kernelHandle(h Handle) unix.FileHandle {
	return unix.NewFileHandle(int32(h[9]), []byte(h[dirHandleHead:len(h)-dirHandleTag]))
}

// A handleMaker makes and checks the handles of one export.
type handleMaker struct {
	kernel bool // name_to_handle_at works, with flags
	flags  int
	mount  uint64
	root   []byte // the root's handle, without its tag
	macs   sync.Pool
}

// init returns the root's handle.
func (m *handleMaker) init(root int, st *unix.Stat_t, key []byte) (h Handle, err error) {
	m.setKey(key)
	m.kernel = true
	for _, m.flags = range []int{0, atHandleFID} {
		if m.root, m.mount, err = m.body(root, "", st); err == nil {
			return m.sign(m.root), nil
		}
	}
	m.kernel = false
	m.root, m.mount, err = m.body(root, "", st)
	return m.sign(m.root), err
}

func (m *handleMaker) setKey(key []byte) {
	m.macs.New = func() any { return hmac.New(sha256.New, key) }
}

// body returns a file's handle without its tag, and the mount that the file is on.
func (m *handleMaker) body(fd int, name string, st *unix.Stat_t) (body []byte, mount uint64, err error) {
	body = binary.BigEndian.AppendUint64(append(make([]byte, 0, MaxHandle+sha256.Size), dirHandleVersion), st.Ino)
	if !m.kernel {
		var stx unix.Statx_t
		err := unix.Statx(fd, name, statFlags, unix.STATX_BTIME|unix.STATX_MNT_ID, &stx)
		return binary.BigEndian.AppendUint64(append(body, 0), uint64(stx.Btime.Sec)*1e9+uint64(stx.Btime.Nsec)), stx.Mnt_id, err
	}
	kernel, id, err := unix.NameToHandleAt(fd, name, m.flags|unix.AT_EMPTY_PATH)
	switch {
	case err != nil:
		return nil, 0, err
	case kernel.Size() > MaxHandle-minDirHandle || uint32(kernel.Type()) > 255:
		return nil, 0, fmt.Errorf("the file system gave a handle of type %d and %d bytes, which NFS has no room for", kernel.Type(), kernel.Size())
	}
	return append(append(body, byte(kernel.Type())), kernel.Bytes()...), uint64(id), nil
}

// make returns the handle of a name in a directory, or of fd itself if the name is empty.
func (m *handleMaker) make(fd int, name string, st *unix.Stat_t) (Handle, error) {
	body, mount, err := m.body(fd, name, st)
	switch {
	case err == unix.EOPNOTSUPP, err == nil && mount != m.mount:
		return "", unix.EACCES // It is on another file system.
	case err != nil:
		return "", err
	}
	return m.sign(body), nil
}

func (m *handleMaker) sign(body []byte) Handle {
	mac := m.macs.Get().(hash.Hash)
	defer m.macs.Put(mac)
	mac.Reset()
	mac.Write(m.root)
	mac.Write(body)
	return Handle(mac.Sum(body)[:len(body)+dirHandleTag])
}

func (m *handleMaker) genuine(h Handle) bool {
	body := append(make([]byte, 0, MaxHandle+sha256.Size), h[:len(h)-dirHandleTag]...)
	return hmac.Equal([]byte(m.sign(body)), []byte(h))
}
