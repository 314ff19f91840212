package nfsd

import (
	"fmt"
	"io"
)

// DirConfig holds the settings of a [Dir]. A zero field means its default.
type DirConfig struct {
	// StateDir is where the key of the handles and the list of clients are kept, in
	// a directory for each exported path. If they are lost, clients have to mount
	// again. The default is xprtrdma/nfsd in $XDG_STATE_HOME, or in ~/.local/state.
	// It must lie outside the export, or on a file system that is mounted right below that.
	StateDir string
}

// A Dir is a [Backend] of a local directory, on Linux 5.8 or later.
//
// In a process of root's, each call runs as its caller, so permissions, ACLs and
// quotas are the kernel's own. In any other, every caller acts as that one user.
//
// Handles last through renames and restarts. They are signed, and name nothing
// outside the directory. With CAP_DAC_READ_SEARCH, and a file system that knfsd could
// export, the kernel finds a handle's file. Otherwise, or when the kernel cannot tell
// whether that file is still inside, the Dir remembers where up to 500,000 files are,
// and searches the tree for any other, as after a restart.
//
// A file that a local program moves out of the directory goes stale, within a second
// at most. A file that moves within the directory keeps its handle, but is taken to
// be stale for a while if it moves under each of three searches in a row.
//
// File systems that are mounted below the directory are not exported. Their names are
// listed, but give EACCES. If its own is read-only when it is opened, so is the Dir.
type Dir struct {
	Backend
	closer io.Closer
}

// OpenDir returns a backend of a directory. cfg may be nil. Only one Dir at a time
// can have a path and a StateDir.
func OpenDir(path string, cfg *DirConfig) (*Dir, error) {
	if cfg == nil {
		cfg = new(DirConfig)
	}
	d, err := openDir(path, cfg.StateDir)
	if err != nil {
		return nil, fmt.Errorf("nfsd: cannot export %q: %w", path, err)
	}
	return d, nil
}

// Close syncs and closes the files that the Dir has open. Those of calls that are
// still running are closed when these return.
func (d *Dir) Close() error { return d.closer.Close() }
