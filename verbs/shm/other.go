//go:build !linux

package shm

import (
	"context"
	"errors"
	"fmt"
	"net"
)

var errNotLinux = fmt.Errorf("%w: the shm provider needs Linux; use iwarp", errors.ErrUnsupported)

func (network) Dial(context.Context, string) (net.Conn, error)       { return nil, errNotLinux }
func (network) Listen(context.Context, string) (net.Listener, error) { return nil, errNotLinux }
