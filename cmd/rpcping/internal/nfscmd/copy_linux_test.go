package nfscmd

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/treecopy"
)

func TestInterruptEndsTheWaitForAPipesReader(t *testing.T) {
	for name, comes := range map[string]bool{"none comes": false, "it stops reading": true} {
		t.Run(name, func(t *testing.T) {
			source, pipe := filepath.Join(t.TempDir(), "source"), filepath.Join(t.TempDir(), "pipe")
			if err := errors.Join(os.WriteFile(source, make([]byte, 4<<20), 0o600), syscall.Mkfifo(pipe, 0o600)); err != nil {
				t.Fatal(err)
			}
			ctx, interrupt := context.WithCancel(t.Context())
			defer interrupt()
			result := make(chan error)
			go func() {
				result <- new(run).getStream(ctx, treecopy.New(ctx, treecopy.Options{}), treecopy.Local(source), pipe)
			}()
			read := func() {
				f, err := os.Open(pipe)
				if err != nil {
					t.Fatal(err)
				}
				t.Cleanup(func() { f.Close() })
				if comes {
					_, _ = f.Read(make([]byte, 1)) // It only waits for the copy to begin.
				}
			}
			if comes {
				read()
			} else {
				defer read() // This ends the goroutine that is still opening the pipe.
			}
			if interrupt(); <-result == nil {
				t.Error("the copy claims to have succeeded")
			}
		})
	}
}
