//go:build linux

package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
)

// The shape of the tree, which peer/files.go and yardsticks/libnfs.c know too.
const (
	smallSize   = 16 * kib
	filesPerDir = 32
	bigSize     = 256 * mib
	writers     = 32

	// A set of more small files than this has only holes, which take no memory.
	maxFilled = 512
)

// A tree is the files that NFS servers export, on tmpfs: "big", "written/N" for
// each writer, and for each number of small files "small/FILES/A/B/C".
type tree struct {
	dir  string
	sets map[int]bool
}

// with returns the tree's directory, once it has a set of that many small files.
func (t *tree) with(files int) (dir string, err error) {
	if t.sets == nil {
		if err := t.create(); err != nil {
			return "", err
		}
	}
	for i := 0; i < files && !t.sets[files]; i++ {
		var data []byte
		if files <= maxFilled {
			data = testprog.Pattern(smallSize)
		}
		name := fmt.Sprintf("small/%d/%d/%d/%d", files, i/filesPerDir/filesPerDir, i/filesPerDir%filesPerDir, i%filesPerDir)
		if err := t.write(name, data, smallSize); err != nil {
			return "", err
		}
	}
	t.sets[files] = true
	return t.dir, nil
}

func (t *tree) create() (err error) {
	if os.Geteuid() != 0 {
		return errors.New("the NFS servers need root, and namespaces of their own")
	}
	if t.dir, err = os.MkdirTemp("/dev/shm", "xprtrdma-bench"); err != nil {
		return err
	}
	t.sets = map[int]bool{}
	err = t.write("big", testprog.Pattern(bigSize), bigSize)
	for i := range writers {
		err = errors.Join(err, t.write(fmt.Sprint("written/", i), nil, 0))
	}
	return err
}

func (t *tree) write(name string, data []byte, size int64) error {
	path := filepath.Join(t.dir, name)
	return errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, data, 0o644), os.Truncate(path, size))
}
