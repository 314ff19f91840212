package nfsd

import (
	"errors"
	"fmt"
	"io/fs"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"
)

// An identity is the process's own, from which it changes to a caller's and back.
//
// To the kernel each thread has its own IDs. These functions change only one thread's,
// and keep it to their goroutine meanwhile, so the rest of the program is not affected.
// They set the effective user, which also drops every capability.
type identity struct {
	isRoot   bool
	uid, gid uint32
	groups   []int
}

func (id *identity) init() (err error) {
	id.uid, id.gid = uint32(unix.Geteuid()), uint32(unix.Getegid())
	if id.isRoot = id.uid == 0; !id.isRoot {
		return nil
	}
	if id.groups, err = unix.Getgroups(); err != nil {
		return err
	}
	// To carry on would make every caller root.
	err = id.as(&Caller{UID: nobody, GID: nobody, Groups: []uint32{nobody}}, func() error {
		if unix.Setgroups(id.groups) == nil {
			return errors.New("the user keeps root's capabilities")
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("root cannot act as another user here (%w); grant it CAP_SETUID and CAP_SETGID, or run as an ordinary user", err)
	}
	return nil
}

// actingUID returns the user whose permissions a caller gets.
func (id *identity) actingUID(c *Caller) uint32 {
	if id.isRoot {
		return c.UID
	}
	return id.uid
}

// setEffective is setresuid or setresgid for this thread alone.
func setEffective(trap uintptr, id uint32) error {
	if _, _, errno := unix.RawSyscall(trap, noID, uintptr(id), noID); errno != 0 {
		return errno
	}
	return nil
}

// restored ends the call if the thread could not get its IDs back. The thread is not
// unlocked then, so no other goroutine gets it.
func restored(err error) {
	if err != nil {
		panic(fmt.Sprintf("nfsd: a thread cannot get its own IDs back: %v", err))
	}
}

// asUser runs f as the caller's user, but in the process's groups.
func (id *identity) asUser(c *Caller, f func() error) error {
	if !id.isRoot || c.UID == 0 {
		return f()
	}
	runtime.LockOSThread()
	if c.UID == noID || setEffective(sysSetresuid, c.UID) != nil {
		runtime.UnlockOSThread()
		return unix.EACCES // The ID is not in this user namespace.
	}
	defer func() {
		restored(setEffective(sysSetresuid, 0))
		runtime.UnlockOSThread()
	}()
	return f()
}

// as runs f as the caller, with the caller's groups.
func (id *identity) as(c *Caller, f func() error) error {
	if !id.isRoot || c.UID == 0 && c.GID == id.gid {
		return f()
	}
	runtime.LockOSThread()
	if len(c.Groups)+len(id.groups) > 0 {
		groups := make([]int, len(c.Groups))
		for i, group := range c.Groups {
			groups[i] = int(group)
		}
		if unix.Setgroups(groups) != nil {
			runtime.UnlockOSThread()
			return unix.EACCES
		}
	}
	defer func() {
		restored(setEffective(sysSetresgid, id.gid))
		if len(c.Groups)+len(id.groups) > 0 {
			restored(unix.Setgroups(id.groups))
		}
		runtime.UnlockOSThread()
	}()
	if c.GID == noID || setEffective(sysSetresgid, c.GID) != nil {
		return unix.EACCES
	}
	return id.asUser(c, f)
}

// A grant is what the kernel has said that one caller may do with a file.
type grant struct {
	uid, gid       uint32
	groups         []uint32
	file           [3]uint32 // the mode, the owner and the group that it had
	asked, allowed fs.FileMode
}

// may returns those of the wanted permissions that the caller has. Asking the kernel
// as the caller takes several system calls, so the node keeps the last caller's answer.
func (d *localDir) may(f *openNode, c *Caller, want fs.FileMode) (fs.FileMode, error) {
	if uid := d.self.actingUID(c); uid != 0 && uid == f.st.Uid {
		return fs.FileMode(f.st.Mode>>6) & want, nil // An ACL has no more to say of the owner.
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	g, file := &f.grant, [3]uint32{f.st.Mode, f.st.Uid, f.st.Gid}
	if g.uid != c.UID || g.gid != c.GID || g.file != file || !slices.Equal(g.groups, c.Groups) {
		*g = grant{uid: c.UID, gid: c.GID, groups: append(g.groups[:0], c.Groups...), file: file}
	}
	if want&^g.asked == 0 {
		return g.allowed & want, nil
	}
	err := d.self.as(c, func() error {
		for _, bit := range [...]fs.FileMode{mayRead, mayWrite, mayExec} {
			if want&^g.asked&bit == 0 {
				continue
			}
			switch err := unix.Faccessat2(f.fd, "", uint32(bit), unix.AT_EMPTY_PATH|unix.AT_EACCESS); err {
			case nil:
				g.allowed |= bit
			case unix.EACCES, unix.EPERM, unix.EROFS:
			default:
				return err
			}
			g.asked |= bit
		}
		return nil
	})
	return g.allowed & want, err
}
