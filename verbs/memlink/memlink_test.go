package memlink_test

import (
	"testing"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/verbs/verbstest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestConformance(t *testing.T) {
	verbstest.TestProvider(t, func(*testing.T) verbstest.Network {
		p := memlink.New()
		return verbstest.Network{Client: p, Server: p, Addr: "127.0.0.1:0"}
	}, nil)
}
