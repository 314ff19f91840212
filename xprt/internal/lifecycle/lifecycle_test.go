package lifecycle

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
)

var errClosed = errors.New("closed")

func TestStop(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		s := New[int](2, errClosed)
		l, _ := net.Pipe()
		serve := func() error { return s.Serve(l, func() error { _, err := l.Read(make([]byte, 1)); return err }) }
		if err := s.Serve(l, func() error { return io.EOF }); err != io.EOF {
			t.Errorf("a listener's own failure: %v", err)
		}
		served := make(chan error)
		go func() { served <- serve() }()
		synctest.Wait()
		if err := errors.Join(s.Admit(), s.Admit(), s.Enlist(1)); err != nil || s.Admit() == nil {
			t.Fatalf("two places must be given, and no third: %v", err)
		}

		if conns := s.Stop(); !slices.Equal(conns, []int{1}) {
			t.Errorf("Stop returned %v", conns)
		}
		_, attachErr := s.Attach()
		for i, err := range []error{<-served, serve(), s.Admit(), s.Enlist(2), attachErr} {
			if err != errClosed {
				t.Errorf("step %d after Stop: %v", i, err)
			}
		}
		s.Release(1)
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		if s.AwaitEmpty(ctx) {
			t.Error("the server is empty with a place taken")
		}
		s.Release(2)
		if len(s.Stop()) > 0 || !s.AwaitEmpty(t.Context()) {
			t.Error("the server is not empty")
		}
	})
}

func TestAwaitDetachedLastsWhileThereIsProgress(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		s := New[int](1, errClosed)
		for i := range 6 {
			if detach, _ := s.Attach(); i > 0 { // the first is stuck
				time.AfterFunc(time.Duration(i)*time.Second, detach)
			}
		}
		began := time.Now()
		s.AwaitDetached()
		if got, want := time.Since(began), 5*time.Second+closePatience; got != want {
			t.Errorf("it waited for %v, want %v", got, want)
		}
	})
}
