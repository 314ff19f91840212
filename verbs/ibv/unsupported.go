//go:build !(ibv && cgo && linux)

package ibv

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/xprtrdma/xprtrdma/verbs"
)

var errNotBuilt = fmt.Errorf("ibv: %w by this build: on Linux, install libibverbs-dev and librdmacm-dev "+
	"(or rdma-core-devel), and build with CGO_ENABLED=1 and -tags ibv", errors.ErrUnsupported)

type system struct{}

func (*Provider) resolve(context.Context, string, verbs.QPConfig) (verbs.QP, error) {
	return nil, errNotBuilt
}

func (*Provider) listen(context.Context, string) (verbs.Listener, error) { return nil, errNotBuilt }

func (*Provider) openDatagram(context.Context, netip.Addr, uint32, verbs.QPConfig) (verbs.DatagramQP, error) {
	return nil, errNotBuilt
}

func (*Provider) alloc(int) ([]byte, error) { return nil, errNotBuilt }

func (*Provider) free([]byte) {}

func devices() ([]Device, error) { return nil, errNotBuilt }

func adopt([]byte) error { return nil }

func disown([]byte) {}
