//go:build linux

package lab

import (
	"errors"
	"syscall"
	"testing"
)

// Redial calls dial until it finds a free local port. willscott/go-nfs-client
// binds a random one for each connection, and gives up if that is taken.
func Redial[T any](t testing.TB, dial func() (T, error)) T {
	t.Helper()
	for try := 1; ; try++ {
		v, err := dial()
		if err == nil {
			return v
		}
		if try == 10 || !errors.Is(err, syscall.EADDRINUSE) {
			t.Fatal(err)
		}
	}
}
