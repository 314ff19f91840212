package nfs

import (
	"context"
	"hash/maphash"
	"io/fs"
	"math"
	"math/rand/v2"
	"time"

	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

const (
	// listSize is the most bytes of directory entries in a reply.
	listSize = 64 << 10

	// maxBlock is Linux's largest READ or WRITE. Some servers offer more than
	// they can take.
	maxBlock = 1 << 20

	// defaultBlock serves a server that does not state its sizes.
	defaultBlock = 32 << 10
)

// A handle names a file to its server.
type handle string

var hashSeed = maphash.MakeSeed()

func (h handle) hash() uint64 { return maphash.String(hashSeed, string(h)) }

func decodeHandle(d *nfsproto.Decoder) handle { return handle(d.Opaque(nfsproto.MaxHandle4)) }

// decodeSize decodes a file's size. Go cannot reach past the largest int64.
func decodeSize(d *nfsproto.Decoder) int64 { return int64(min(d.Uint64(), math.MaxInt64)) }

// A protocol is one version of NFS, reduced to what both versions have. A name
// is one part of a path, and is never "." or "..".
type protocol interface {
	// root returns a directory at or above dir, which is a clean absolute path
	// on the server, and the path from there to dir.
	root(ctx context.Context, dir string) (h handle, below string, err error)

	// sizes takes the handle that root returned, and that of the mounted directory.
	sizes(ctx context.Context, root, mounted handle) (read, write blockSizes, err error)

	// close tells the server that the mount has ended, as far as ctx allows.
	close(ctx context.Context)

	getattr(ctx context.Context, h handle) (*fileInfo, error)
	setattr(ctx context.Context, f fileRef, c change) error
	copyACL(ctx context.Context, from, to handle) error
	space(ctx context.Context, h handle) (Space, error)
	readlink(ctx context.Context, h handle) (string, error)

	// walk looks up names, each in the one before, as far as one round trip allows
	// and at least the first. It goes no further than one that is no directory.
	walk(ctx context.Context, dir handle, names []string) (step, error)

	// readdir returns the entries at the cursor, and moves it past them. An entry
	// for which the server gave no attributes has no info.
	readdir(ctx context.Context, at *cursor) ([]dirEntry, error)

	// open opens the regular file at a place, or makes one if that is missing, and
	// then fails if the name exists. The caller releases the result's state.
	open(ctx context.Context, p place, how opening) (opened, error)

	make(ctx context.Context, dir handle, name string, n node) (handle, error)
	link(ctx context.Context, h, dir handle, name string) error
	remove(ctx context.Context, dir handle, name string, isDir bool) error
	rename(ctx context.Context, fromDir handle, from string, toDir handle, to string) error

	// read and write make one call each, which may move only a part of the data.
	read(ctx context.Context, f fileRef, offset int64, buf []byte) (n int, eof bool, err error)
	write(ctx context.Context, f fileRef, offset int64, data []byte, how stability) (written, error)

	// commit makes stable the file's WRITEs that returned the same verifier.
	commit(ctx context.Context, h handle) (verifier uint64, err error)
}

// A fileRef names a file whose data is to be used. It has a state if the server
// knows that the file is open, which it never does in version 3.
type fileRef struct {
	handle handle
	state  *openState
}

// A step is how far a walk has got. After an error, the name that failed is the one
// after those found, and dir, unless it is empty, is where that was looked for.
type step struct {
	found  int    // how many of the names
	dir    handle // holds the last that was found
	handle handle
	info   *fileInfo
}

// An opening says how to open a file.
type opening struct {
	access uint32 // ShareRead, ShareWrite or both

	// exclusive asks that a repeat of the call that makes the file not be taken for
	// another creator. perm is for that file.
	exclusive bool
	perm      fs.FileMode

	// first, if set, may be filled from the start of the file by the same call.
	first []byte
}

// opened is a file that has just been opened.
type opened struct {
	fileRef
	info *fileInfo // nil if the file is new

	read int  // bytes of opening.first
	eof  bool // the file ended there
}

// A node is a file to make that is not a regular one.
type node struct {
	mode         fs.FileMode
	target       string // of a symbolic link
	major, minor uint32 // of a device
}

// blockSizes are a server's sizes for READ or for WRITE. Zero means not stated.
type blockSizes struct{ preferred, most uint64 }

// A change is the attributes to set. A nil or zero field is left alone.
type change struct {
	mode         *fs.FileMode
	uid, gid     *uint32
	size         *int64
	atime, mtime time.Time
	touch        bool // sets both times to the server's
}

// createVerifier tells one exclusive create from another. Servers keep it in two
// times, and some cannot keep a time with its top bit set.
func createVerifier() uint64 { return rand.Uint64() & 0x7fffffff_7fffffff }

// A cursor is a place in a directory. With only dir set it is the start.
type cursor struct {
	dir handle

	// below, which only version 4 takes, leads from dir to the directory to list.
	below []string

	cookie, verifier uint64
	eof              bool
}

// A stability is a stable_how: how far a WRITE's data has got when it is answered.
type stability uint32

const (
	unstable stability = nfsproto.Unstable
	fileSync stability = nfsproto.FileSync
)

// written is the result of a WRITE. The verifier changes whenever the server may
// have lost data that was not stable.
type written struct {
	count    uint32
	how      stability
	verifier uint64
}

func (r *request) written() written {
	return written{r.res.Word(), stability(r.res.Word()), r.verifier()}
}

// verifier decodes a write verifier. Those of two servers may be equal by chance, so
// it is mixed with the server's address.
func (r *request) verifier() uint64 {
	if v := r.res.Uint64(); r.res.Err == nil {
		return v ^ r.route.server
	}
	return 0
}
