package backlog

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

type refusal struct {
	request int
	why     error
}

func newQueue(limit int) (*Queue[int], chan refusal) {
	refused := make(chan refusal, limit)
	return New(Config[int]{Limit: limit, MaxAge: time.Minute, Refuse: func(r int, why error) { refused <- refusal{r, why} }}), refused
}

func TestEachRequestLeavesOnce(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		q, refused := newQueue(3)
		for r, want := range []error{nil, nil, nil, ErrFull} {
			if err := q.Offer(r); err != want {
				t.Errorf("Offer(%d) = %v, want %v", r, err, want)
			}
		}
		if !q.Withdraw(0) || q.Withdraw(0) {
			t.Error("a request must be withdrawn exactly once")
		}
		if r, err := q.Accept(t.Context()); r != 1 || err != nil {
			t.Errorf("Accept = %d, %v, want the oldest request", r, err)
		}
		start := time.Now()
		if got := <-refused; got != (refusal{2, ErrExpired}) || time.Since(start) != time.Minute {
			t.Errorf("refused %v after %v", got, time.Since(start))
		}
		_ = q.Offer(4)
		q.Close(net.ErrClosed)
		if got := <-refused; got != (refusal{4, net.ErrClosed}) {
			t.Errorf("Close refused %v", got)
		}
		if err := q.Offer(5); err != net.ErrClosed {
			t.Errorf("Offer after Close = %v", err)
		}
		time.Sleep(time.Hour)
		if len(refused) > 0 {
			t.Errorf("refused %v as well", <-refused)
		}
	})
}

func TestEveryWaiterWakes(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		q, _ := newQueue(8)
		results := make(chan error, 6)
		for range cap(results) {
			go func() { _, err := q.Accept(t.Context()); results <- err }()
		}
		synctest.Wait()
		for r := range 3 {
			_ = q.Offer(r)
		}
		synctest.Wait()
		q.Fail(io.EOF)
		q.Fail(io.ErrClosedPipe)
		for _, want := range []error{nil, nil, nil, io.EOF, io.EOF, io.EOF} {
			if err := <-results; err != want {
				t.Errorf("Accept = %v, want %v", err, want)
			}
		}
	})
}

func TestWarningsAreLimitedAndDoNotEndAccept(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		q, _ := newQueue(1)
		var got []error
		for _, err := range []error{io.EOF, io.ErrNoProgress, io.ErrClosedPipe} {
			q.Warn(err)
			if len(q.Warnings()) > 0 {
				got = append(got, <-q.Warnings())
			}
			time.Sleep(600 * time.Millisecond)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		_, err := q.Accept(ctx)
		if !errors.Is(err, context.DeadlineExceeded) || !slices.Equal(got, []error{io.EOF, io.ErrClosedPipe}) {
			t.Errorf("Accept = %v, after the warnings %v", err, got)
		}
	})
}
