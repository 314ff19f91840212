package verbstest_test

import (
	"testing"

	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/verbs/verbstest"
)

// A provider runs the suite from a test of its own.
func Example() {
	_ = func(t *testing.T) {
		verbstest.TestProvider(t, func(*testing.T) verbstest.Network {
			p := memlink.New()
			return verbstest.Network{Client: p, Server: p, Addr: "127.0.0.1:0"}
		}, nil)
	}
}
