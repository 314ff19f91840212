// Package verbstest is the conformance suite for providers of package verbs,
// as x/net/nettest is for net.Conn.
//
// It asserts what the contract promises and allows what devices differ in. For
// example, a request that the peer refuses must end the connection and move no
// byte out of bounds, but its status may be any error, or for a Send or Write
// even success. A case that needs an ability missing from [verbs.Caps] is
// skipped, and "Post/Unsupported" checks that the ability is refused.
//
// Both ends run in this process, so a mistake in a wire format that both make
// goes unseen. Run the suite under the race detector too.
package verbstest

import (
	"cmp"
	"context"
	"fmt"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// A Network is two providers that can reach each other. They may be the same.
type Network struct {
	Client, Server verbs.Provider

	// Addr is where Server listens: one IP address, and port 0. Datagram
	// queue pairs of both providers are opened on the addresses that a
	// connection between them gets.
	Addr string
}

// Config adjusts the suite. A nil *Config means the defaults.
type Config struct {
	// Skip maps the names of cases to leave out, such as "Keys/WriteBounds",
	// or of whole groups, such as "Keys", to the reason. A name that matches
	// no case fails the test.
	Skip map[string]string

	// Timeout bounds each case; one minute if zero. A provider that is stuck
	// in a call for twice as long makes the test binary panic with all stacks.
	Timeout time.Duration
}

type testCase struct {
	name string
	run  func(*env)
}

// TestProvider runs every case as a subtest of t. It calls makeNetwork once for
// each, which may register clean-up with its t.
func TestProvider(t *testing.T, makeNetwork func(t *testing.T) Network, cfg *Config) {
	if cfg == nil {
		cfg = new(Config)
	}
	cases := slices.Concat(setupCases, transferCases(), atomicCases, postCases, orderCases,
		keyCases(), detachCases, lendCases, bundleCases, failureCases, loadCases, datagramCases)
	skips := make(map[string]string)
	for name, why := range cfg.Skip {
		known := false
		for _, c := range cases {
			if strings.HasPrefix(c.name+"/", name+"/") {
				skips[c.name], known = why, true
			}
		}
		if !known {
			t.Errorf("Config.Skip names %q, which is not a case", name)
		}
	}
	timeout := cmp.Or(cfg.Timeout, time.Minute)
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			if why, ok := skips[c.name]; ok {
				t.Skip(why)
			}
			watchdog := time.AfterFunc(2*timeout, func() {
				debug.SetTraceback("all")
				panic(fmt.Sprintf("verbstest: %s is stuck", t.Name()))
			})
			t.Cleanup(func() { watchdog.Stop() })
			e := &env{T: t, Network: makeNetwork(t)}
			e.ctx, e.cancel = context.WithTimeout(context.Background(), timeout)
			defer e.close()
			c.run(e)
		})
	}
}
