package rpcbind

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	xdr "github.com/rasky/go-xdr/xdr2"

	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

const (
	program = 100000
	port    = "111"

	// The procedures that all versions share. Number 3 is GETPORT in version 2.
	procSet     = 1
	procUnset   = 2
	procGetAddr = 3
	procDump    = 4

	procGetTime     = 6  // from version 3 on
	procGetVersAddr = 9  // in version 4
	procGetAddrList = 11 // in version 4

	protoTCP = 6

	// orderedConnections is NC_TPI_COTS_ORD, the semantics of TCP and of RDMA.
	orderedConnections = 3

	// maxString is libtirpc's limit on each string of these messages.
	maxString = 9000
)

// The types of RFC 1833: rpcb, rpcb_entry and their lists from section 2.1, and
// mapping, for version 2, from section 3.1.
type (
	rpcb struct {
		Program, Version   uint32
		NetID, Addr, Owner string
	}
	rpcbEntry struct {
		Addr, NetID      string
		Semantics        uint32
		Family, Protocol string
	}
	pmap struct{ Program, Version, Protocol, Port uint32 }

	list[T any] struct {
		First *entry[T] `xdr:"optional"`
	}
	entry[T any] struct {
		Value T
		Next  *entry[T] `xdr:"optional"`
	}
)

func (l *list[T]) pushFront(value T) { l.First = &entry[T]{value, l.First} }

// A message is an argument or a result that rasky/go-xdr encodes. The decoder's
// limit bounds each string, and the length of the record bounds a list.
type message struct{ value any }

func (m *message) MarshalXDR(e *oncrpc.Encoder) error {
	_, err := xdr.Marshal(e, m.value)
	return err
}

func (m *message) UnmarshalXDR(d *oncrpc.Decoder) error {
	_, err := xdr.UnmarshalLimited(d, m.value, maxString)
	return err
}

// universal returns a universal address (RFC 5665, section 5.2.3): the IP
// address, then the two bytes of the port.
func universal(addr netip.AddrPort) string {
	return fmt.Sprintf("%v.%d.%d", addr.Addr().WithZone(""), addr.Port()>>8, addr.Port()&0xff)
}

func parseUniversal(s string) (netip.AddrPort, error) {
	parts := strings.Split(s, ".")
	if n := len(parts) - 2; n > 0 {
		ip, ipErr := netip.ParseAddr(strings.Join(parts[:n], "."))
		high, highErr := strconv.ParseUint(parts[n], 10, 8)
		low, lowErr := strconv.ParseUint(parts[n+1], 10, 8)
		if ipErr == nil && highErr == nil && lowErr == nil {
			return netip.AddrPortFrom(ip.WithZone(""), uint16(high<<8|low)), nil
		}
	}
	return netip.AddrPort{}, fmt.Errorf("%.100q is not a universal address", s)
}
