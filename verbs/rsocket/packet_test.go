package rsocket

import (
	"bytes"
	"errors"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
)

func listenPacket(t *testing.T, p verbs.Provider) *packetConn {
	t.Helper()
	c, err := ListenPacket(t.Context(), p, freeAddr())
	must(t, err)
	t.Cleanup(func() { c.Close() })
	return c.(*packetConn)
}

func TestDatagrams(t *testing.T) {
	eachProvider(t, func(t *testing.T, p verbs.Provider) {
		if p.Name() == "iwarp" {
			if _, err := ListenPacket(t.Context(), p, freeAddr()); !errors.Is(err, errors.ErrUnsupported) {
				t.Fatalf("ListenPacket: %v", err)
			}
			return
		}
		a, b := listenPacket(t, p), listenPacket(t, p)
		buf := make([]byte, packetSize)
		pass := func(from, to *packetConn, size int) {
			t.Helper()
			want := randomBytes(size)
			_, err := from.WriteTo(want, to.LocalAddr())
			must(t, err)
			must(t, to.SetReadDeadline(time.Now().Add(10*time.Second)))
			n, addr, err := to.ReadFrom(buf)
			if err != nil {
				t.Fatalf("waiting for %d bytes: %v; %+v", size, err, to.qp.Info())
			}
			if !bytes.Equal(buf[:n], want) || addr.String() != from.LocalAddr().String() {
				t.Fatalf("%d bytes from %v arrived as %d from %v", size, from.LocalAddr(), n, addr)
			}
		}
		pass(a, b, 2032) // by UDP

		// Now that b knows a's queue pair, it has no need of UDP.
		must(t, b.udp.SetWriteDeadline(time.Unix(1, 0)))
		for i := range 2 * packetReceives {
			pass(b, a, []int{0, 1, 1000, 2032}[i%4])
			pass(a, b, 8)
		}
	})
}

func TestDatagramErrors(t *testing.T) {
	p := memlink.New()
	c := listenPacket(t, p)
	if _, err := c.WriteTo(make([]byte, 2033), c.LocalAddr()); !errors.Is(err, syscall.EMSGSIZE) {
		t.Errorf("a long datagram: %v", err)
	}
	for _, addr := range []net.Addr{nil, &net.TCPAddr{}, &net.UDPAddr{}, &net.UDPAddr{IP: net.IPv6loopback, Port: 1}} {
		if _, err := c.WriteTo(nil, addr); !errors.Is(err, syscall.EINVAL) {
			t.Errorf("writing to %#v: %v", addr, err)
		}
	}
	must(t, c.SetDeadline(time.Now().Add(time.Millisecond)))
	if _, _, err := c.ReadFrom(nil); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("ReadFrom past its deadline: %v", err)
	}
	must(t, c.SetDeadline(time.Time{}))
	go c.Close()
	if _, _, err := c.ReadFrom(nil); !errors.Is(err, net.ErrClosed) {
		t.Errorf("ReadFrom during Close: %v", err)
	}
}

func TestDatagramMemoryIsBounded(t *testing.T) {
	c := listenPacket(t, memlink.New())
	c.mu.Lock()
	defer c.mu.Unlock()
	for port := range uint16(2 * maxPeers) {
		from := netip.AddrPortFrom(c.local.Addr(), port)
		c.learn(from, 2)
		c.enqueue(from, nil)
	}
	if len(c.peers) != maxPeers || c.count != maxQueued {
		t.Errorf("%d peers and %d datagrams are kept", len(c.peers), c.count)
	}
}
