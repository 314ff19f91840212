package roce

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

// bindError explains why there is no socket on addr.
func bindError(addr netip.Addr, err error) error {
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		return fmt.Errorf("UDP port %d on %v: %w by another RoCE program or the kernel's rxe; "+
			"use another local address, or the ibv provider where there is a device", wire.Port, addr, err)
	case errors.Is(err, syscall.EADDRNOTAVAIL):
		return fmt.Errorf("%v is not an address of this host: %w", addr, err)
	}
	return err
}

// unreachable explains an ICMP error about a CM message.
func unreachable(peer netip.Addr, err error) error {
	if errors.Is(err, syscall.ECONNREFUSED) {
		return fmt.Errorf("%w: %v does not run RoCE (UDP port %d is closed); start the server, or try the iwarp provider",
			verbs.ErrRefused, peer, wire.Port)
	}
	return fmt.Errorf("%w; check the address and the route to it", err)
}

// silence explains a handshake that got no answer.
func silence(peer netip.Addr, waited time.Duration) error {
	return fmt.Errorf("%w: no answer from %v in %v; check the address, that it runs RoCE, and that UDP port %d is open both ways",
		syscall.ETIMEDOUT, peer, waited.Round(100*time.Millisecond), wire.Port)
}

// rejection explains a REJ.
func rejection(reason wire.Reason, port uint16) error {
	var why string
	switch reason {
	case wire.NoListener:
		return fmt.Errorf("%w: the host runs RoCE, but nothing listens on RDMA port %d", verbs.ErrRefused, port)
	case wire.Consumer:
		return verbs.ErrRejected
	case wire.NoResources:
		why = "it is not keeping up with new connections; try again later"
	case wire.TimedOut:
		why = "it gave up on the handshake"
	case wire.BadCommID, wire.Stale:
		why = "it no longer knows the connection"
	case wire.BadGID:
		why = "the addresses in the request are not those of the packet; RoCE does not cross NAT"
	case wire.BadMTU:
		return fmt.Errorf("%w: %w for its link; give the interfaces at both ends the same MTU", verbs.ErrRejected, verbs.ErrMTU)
	default:
		why = fmt.Sprintf("CM reason %d", reason)
	}
	return fmt.Errorf("%w: %s", verbs.ErrRejected, why)
}
