package nfsd

import (
	"context"
	"errors"
	"io/fs"
	"net/netip"
	"time"
)

// A Backend keeps the files that a [Server] exports. Embed [Unsupported] in one,
// and write only the methods that your storage has.
//
// The methods run concurrently. They must not keep a Caller or a buffer. The
// context carries the operation's span. It ends with the client's connection, or up
// to two minutes later for Sync and for a change that could not be repeated. A method may
// therefore still be running when the server has been closed.
//
// A name has 1 to 255 bytes, none of them a slash or a NUL, and is not "." or
// "..", but see Lookup. An offset is not negative, and adding its length does not
// overflow. Unless [Info.ChecksCallers] is set, the server has also checked each
// file's type, and the caller's permission by the file's mode.
//
// An error reaches the client as the [syscall.Errno] that it wraps, or else as the
// one for [fs.ErrNotExist] and its kin or [errors.ErrUnsupported], or else as EIO.
// EAGAIN makes the client try again later. For a handle whose file is gone, return
// [syscall.ESTALE].
//
// Every change but a Write must be on stable storage when its method returns.
type Backend interface {
	// Info describes the backend. The server calls it once.
	Info() Info

	// Getattr describes a file.
	Getattr(ctx context.Context, c *Caller, file Handle) (Attr, error)

	// Lookup finds a name in a directory, and does not follow a symbolic link. In
	// any directory but the root the name may be "..".
	Lookup(ctx context.Context, c *Caller, dir Handle, name string) (Handle, Attr, error)

	// ReadDir calls yield with the entries after the one that had the cookie, or
	// from the first if that is 0, until yield returns false. It leaves out "." and
	// "..". Unless full is set, the entries may be brief.
	ReadDir(ctx context.Context, c *Caller, dir Handle, cookie uint64, full bool, yield func(Entry) bool) error

	// Read returns at most len(buf) bytes of a file, and none only at its end. buf
	// is the memory that the reply is sent from. It may hold other files' bytes.
	Read(ctx context.Context, c *Caller, file Handle, offset int64, buf []byte) (ReadResult, error)

	// Readlink returns the target of a symbolic link.
	Readlink(ctx context.Context, c *Caller, link Handle) (string, error)

	// Access returns what the caller may do with a file, as the bits 4 to read, 2
	// to write and 1 to execute or search. It is called only with Info.ChecksCallers.
	Access(ctx context.Context, c *Caller, file Handle) (fs.FileMode, Attr, error)

	// Space returns the room in the storage.
	Space(ctx context.Context, c *Caller) (Space, error)

	// Write writes all of data, which lies where it arrived, and returns the file's
	// new attributes. Reads must see the data at once, but it need not be stable.
	// A Write that fails must not lose earlier ones, unless it counts that in Losses
	// or makes the file's next Sync fail.
	Write(ctx context.Context, c *Caller, file Handle, offset int64, data []byte) (Attr, error)

	// Sync makes all that has been written to a file stable. The Syncs of one file take
	// turns, and one may serve several callers. After an error, clients write again what
	// they have not committed, unless it is ESTALE, EISDIR or EINVAL, which say that the
	// file has no data to sync.
	Sync(ctx context.Context, c *Caller, file Handle) error

	// Losses counts the times that data may have been lost between its Write and
	// its Sync without an error from either, as when a node of the storage restarts.
	// It is called for each WRITE and COMMIT, and must be quick.
	Losses() uint64

	// Setattr changes a file's attributes, and returns them all.
	Setattr(ctx context.Context, c *Caller, file Handle, change Change) (Attr, error)

	// Create makes a file of any type, which the caller owns. It fails with
	// [fs.ErrExist] if the name is taken.
	Create(ctx context.Context, c *Caller, dir Handle, name string, file NewFile) (Handle, Attr, error)

	// Link gives a file another name.
	Link(ctx context.Context, c *Caller, file, dir Handle, name string) error

	// Remove is rmdir(2) if isDir is set, and otherwise unlink(2).
	Remove(ctx context.Context, c *Caller, dir Handle, name string, isDir bool) error

	// Rename is rename(2): it replaces what has the new name, in one step. The
	// file keeps its handle.
	Rename(ctx context.Context, c *Caller, fromDir Handle, from string, toDir Handle, to string) error

	// Hold says that a client of version 4.1 has opened a file. If it can, the
	// backend keeps the file until release is called, even when it has no name left.
	// release may be nil.
	Hold(file Handle) (release func())
}

// A Handle names a file in a backend, in 1 to [MaxHandle] bytes.
//
// Clients keep handles for as long as they are mounted. So a file has only one,
// through renames, restarts and upgrades, and no other file ever gets it. A client
// may also send any bytes as a handle, which must not lead outside the export.
type Handle string

// MaxHandle is the most bytes in a Handle.
const MaxHandle = 60

// Info describes a backend.
type Info struct {
	// Root is the exported directory, which clients mount as "/".
	Root Handle

	// ReadOnly makes the server refuse every change.
	ReadOnly bool

	// ChecksCallers says that each method checks the caller's permission and the
	// file's type by itself. It must then let a file's owner read, write and truncate
	// it whatever its mode is, since the owner may have opened it before that was set.
	ChecksCallers bool

	// NeverBlocks says that every method is quick, as in memory. The server then
	// runs them on the goroutine that reads the connection, which is faster.
	NeverBlocks bool

	// StateDir is a directory, for this server alone, in which it notes the clients
	// that have files open, so that they can reclaim their locks after a restart. If
	// it is empty there is no grace time: clients open their files again, but lose
	// their locks.
	StateDir string
}

// A Caller is who makes a call, after root has been squashed.
type Caller struct {
	UID, GID uint32
	Groups   []uint32 // the other groups

	// Principal is the name that Kerberos has proved. If it is empty, the IDs are
	// only the client's own word.
	Principal string

	Addr netip.AddrPort
}

// Attr is a file's attributes. All but Mode, Size and ModTime have defaults.
type Attr struct {
	Mode     fs.FileMode // the type, the permissions, and the setuid, setgid and sticky bits
	Size     int64
	UID, GID uint32

	// ChangeTime must move with every change to the file, or to a directory's
	// entries, since clients check their caches by it. It and AccessTime default to
	// ModTime.
	ModTime, ChangeTime, AccessTime time.Time

	FileID       uint64 // the inode number; the default is a hash of the handle
	Links        uint32 // how many names the file has; the default is 1
	Holes        int64  // Size less the bytes of storage that the file takes
	Major, Minor uint32 // of a device
}

// An Entry is a name in a directory.
type Entry struct {
	Name string

	// Cookie is where a listing goes on after this entry. It is not 0, and should be
	// below 1<<63. It should stay right while other entries come and go, or a client
	// that removes files as it lists them will miss some.
	Cookie uint64

	// A brief entry has no Handle, and of Attr only FileID and the type in Mode.
	Handle Handle
	Attr   Attr
}

// A ReadResult is the result of [Backend.Read].
type ReadResult struct {
	// Data is the start of the buffer that Read was given, or else memory of the
	// backend's own, which is sent from where it lies and must not change until Done.
	Data []byte

	// Done, if set, is called once the reply has left. It must not block.
	Done func()

	// Attr is the file's attributes, whose Size tells the client where the file ends.
	Attr Attr
}

// A NewFile is what [Backend.Create] makes.
type NewFile struct {
	Mode         fs.FileMode // the type and the permissions, to which no umask applies
	Target       string      // of a symbolic link
	Major, Minor uint32      // of a device
}

// A Change is the attributes to set. A nil field is left alone.
type Change struct {
	Size     *int64
	Mode     *fs.FileMode // without the type
	UID, GID *uint32

	AccessTime, ModTime *time.Time

	// Touch says that the times are the present, and not of the caller's choosing.
	// Then it is enough that the caller may write the file.
	Touch bool
}

// Space is the room in a backend's storage.
type Space struct {
	Total, Free, Available uint64 // bytes; Available is for those who are not root
	Files, FreeFiles       uint64
}

// Unsupported is for embedding in a [Backend]. It has every method but Info,
// Getattr, Lookup, ReadDir and Read. They return [errors.ErrUnsupported], except
// that Space reports much room, and Losses and Hold do nothing.
//
// A backend that has Write needs Sync too, even if that has nothing to do.
type Unsupported struct{}

// Readlink implements [Backend].
func (Unsupported) Readlink(context.Context, *Caller, Handle) (string, error) {
	return "", errors.ErrUnsupported
}

// Access implements [Backend].
func (Unsupported) Access(context.Context, *Caller, Handle) (fs.FileMode, Attr, error) {
	return 0, Attr{}, errors.ErrUnsupported
}

// Space implements [Backend].
func (Unsupported) Space(context.Context, *Caller) (Space, error) {
	const bytes, files = 1 << 50, 1 << 30
	return Space{Total: bytes, Free: bytes, Available: bytes, Files: files, FreeFiles: files}, nil
}

// Write implements [Backend].
func (Unsupported) Write(context.Context, *Caller, Handle, int64, []byte) (Attr, error) {
	return Attr{}, errors.ErrUnsupported
}

// Sync implements [Backend].
func (Unsupported) Sync(context.Context, *Caller, Handle) error { return errors.ErrUnsupported }

// Losses implements [Backend].
func (Unsupported) Losses() uint64 { return 0 }

// Setattr implements [Backend].
func (Unsupported) Setattr(context.Context, *Caller, Handle, Change) (Attr, error) {
	return Attr{}, errors.ErrUnsupported
}

// Create implements [Backend].
func (Unsupported) Create(context.Context, *Caller, Handle, string, NewFile) (Handle, Attr, error) {
	return "", Attr{}, errors.ErrUnsupported
}

// Link implements [Backend].
func (Unsupported) Link(context.Context, *Caller, Handle, Handle, string) error {
	return errors.ErrUnsupported
}

// Remove implements [Backend].
func (Unsupported) Remove(context.Context, *Caller, Handle, string, bool) error {
	return errors.ErrUnsupported
}

// Rename implements [Backend].
func (Unsupported) Rename(context.Context, *Caller, Handle, string, Handle, string) error {
	return errors.ErrUnsupported
}

// Hold implements [Backend].
func (Unsupported) Hold(Handle) (release func()) { return nil }
