package nfs

import (
	"context"
	"io/fs"
	"math/rand/v2"
	"time"
)

const (
	maxHandle = 128  // NFS4_FHSIZE, which is more than version 3's
	maxPath   = 4096 // of a path or a link's target, as in Linux

	// listSize is the most bytes of directory entries in a reply.
	listSize = 64 << 10

	// maxBlock is Linux's largest READ or WRITE. Some servers offer more than
	// they can take.
	maxBlock = 1 << 20

	// defaultBlock serves a server that does not state its sizes.
	defaultBlock = 32 << 10
)

// The bits of ACCESS, which are the same in both versions.
const (
	accessRead   = 0x1
	accessModify = 0x4
)

// A handle names a file to its server.
type handle string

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
	setattr(ctx context.Context, h handle, c change) error
	access(ctx context.Context, h handle, want uint32) (granted uint32, err error)
	space(ctx context.Context, h handle) (Space, error)
	readlink(ctx context.Context, h handle) (string, error)
	lookup(ctx context.Context, dir handle, name string) (handle, *fileInfo, error)

	// readdir returns the entries at the cursor, and moves it past them. An entry
	// for which the server gave no attributes has no info.
	readdir(ctx context.Context, dir handle, at *cursor) ([]dirEntry, error)

	// create fails if the name exists. If exclusive is set, a repeat of the call is
	// not taken for another creator, as far as the server can tell.
	create(ctx context.Context, dir handle, name string, perm fs.FileMode, exclusive bool) (handle, error)
	mkdir(ctx context.Context, dir handle, name string, perm fs.FileMode) error
	symlink(ctx context.Context, dir handle, name, target string) error
	link(ctx context.Context, h, dir handle, name string) error
	remove(ctx context.Context, dir handle, name string, isDir bool) error
	rename(ctx context.Context, fromDir handle, from string, toDir handle, to string) error

	// read and write make one call each, which may move only a part of the data.
	read(ctx context.Context, h handle, offset int64, buf []byte) (n int, eof bool, err error)
	write(ctx context.Context, h handle, offset int64, data []byte, how stability) (written, error)

	// commit makes stable the file's WRITEs that returned the same verifier.
	commit(ctx context.Context, h handle) (verifier uint64, err error)
}

// blockSizes are a server's sizes for READ or for WRITE. Zero means not stated.
type blockSizes struct{ preferred, most uint64 }

// A change is the attributes to set. A nil or zero field is left alone.
type change struct {
	mode         *fs.FileMode
	size         *int64
	atime, mtime time.Time
	touch        bool // sets both times to the server's
}

// createVerifier tells one exclusive create from another. Servers keep it in two
// times, and some cannot keep a time with its top bit set.
func createVerifier() uint64 { return rand.Uint64() & 0x7fffffff_7fffffff }

// A cursor is a place in a directory. Its zero value is the start.
type cursor struct {
	cookie, verifier uint64
	eof              bool
}

// A stability is a stable_how: how far a WRITE's data has got when it is answered.
type stability uint32

const (
	unstable stability = 0
	fileSync stability = 2
)

// written is the result of a WRITE. The verifier changes whenever the server may
// have lost data that was not stable.
type written struct {
	count    uint32
	how      stability
	verifier uint64
}

func (d *decoder) written() written { return written{d.word(), stability(d.word()), d.uint64()} }
