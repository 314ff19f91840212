package cli

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
)

func TestWording(t *testing.T) {
	const addr = "192.0.2.2:20049"
	by := func(provider, op string, err error) error {
		return &verbs.OpError{Provider: provider, Op: op, Addr: addr, Err: err}
	}
	in := func(op string, err error) error { return &xprt.OpError{Op: op, Addr: addr, Err: err} }
	both := in("dial", fmt.Errorf("%w; %w; ibv: none", by("iwarp", "dial", verbs.ErrRefused), by("roce", "probe", context.DeadlineExceeded)))
	busy := errors.New("address already in use")
	for want, err := range map[string]error{
		"cannot connect to @: iwarp: connection refused; roce: too slow; ibv: none": DialError(addr, expired(both, "too slow")),
		"mounting: cannot connect to @: connection refused":                         fmt.Errorf("mounting: %w", in("dial", &net.OpError{Op: "dial", Net: "tcp", Err: verbs.ErrRefused})),
		"cannot listen on @: iwarp: address already in use":                         in("listen", by("iwarp", "listen", busy)),
		"cannot listen on @: roce: address already in use":                          by("roce", "listen", busy),
		"seq=1: connection lost: iwarp: connection refused":                         fmt.Errorf("seq=1: %w", in("call", fmt.Errorf("%w: %w", xprt.ErrConnLost, by("iwarp", "dial", verbs.ErrRefused)))),
		"open dial a:1: b: address already in use":                                  fmt.Errorf("open %s: %w", "dial a:1: b", busy),
	} {
		if got := (Wording{}).Of(err); got != strings.ReplaceAll(want, "@", addr) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
