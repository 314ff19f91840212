//go:build linux

package roce_test

import (
	"net/netip"
	"testing"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/internal/loopback"
	"github.com/xprtrdma/xprtrdma/verbs/roce"
	"github.com/xprtrdma/xprtrdma/verbs/verbstest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestConformance(t *testing.T) {
	verbstest.TestProvider(t, func(*testing.T) verbstest.Network {
		return verbstest.Network{Client: roce.New(nil), Server: roce.New(nil), Addr: netip.AddrPortFrom(loopback.Addr(), 0).String()}
	}, nil)
}
