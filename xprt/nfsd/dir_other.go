//go:build !linux

package nfsd

import (
	"errors"
	"fmt"
)

func openDir(_, _ string) (*Dir, error) {
	return nil, fmt.Errorf("%w: OpenDir needs Linux; FS can serve an os.Root read-only", errors.ErrUnsupported)
}
