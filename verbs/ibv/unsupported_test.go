//go:build !(ibv && cgo && linux)

package ibv

import (
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/verbs"
)

func TestSaysHowToGetIt(t *testing.T) {
	p := New(nil)
	_, resolve := p.Resolve(t.Context(), "127.0.0.1:20049", verbs.QPConfig{})
	_, listen := p.Listen(t.Context(), "127.0.0.1:0")
	_, datagram := p.OpenDatagram(t.Context(), netip.IPv6Loopback(), 1, verbs.QPConfig{})
	_, alloc := p.Alloc(1)
	_, devices := Devices()
	for _, err := range []error{resolve, listen, datagram, alloc, devices} {
		if !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), "-tags ibv") {
			t.Errorf("got %v, want an error that is unsupported and names the tag", err)
		}
	}
}
