package observe

import (
	"context"
	"testing"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/trace"
)

// Calls that end without ever waiting, as at their deadline, must not queue without bound.
func TestLosslessQueueIsBounded(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		letGo := make(chan struct{})
		defer close(letGo)
		o := New(Settings{Lossless: true, Hook: func(context.Context, *trace.Record) { <-letGo }}, Source{Role: Client})
		call := new(rpcmsg.Call).Append(nil)
		for range maxLossless + 10 {
			o.Call(t.Context(), call, len(call)).End(nil)
		}
		o.Close(t.Context())
		if !o.Backlogged() || o.Dropped() != 10 {
			t.Errorf("%d records wait, and %d were dropped", o.exports.Len(), o.Dropped())
		}
	})
}
