//go:build lab

package rping_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/verbs/rsocket"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func providerFor(t *testing.T, g *lab.Guest) verbs.Provider {
	t.Helper()
	p, err := provider.New(g.Provider, nil)
	must(t, err)
	return p
}

// A load is one run of rstream: each way, iterations bursts of count transfers.
type load struct{ size, count, iterations int }

func (l load) flags() string {
	return fmt.Sprintf("-T v -T b -S %d -C %d -I %d", l.size, l.count, l.iterations)
}

// play is the other end of rstream -T v, whose bytes count up in each direction.
func (l load) play(t *testing.T, c net.Conn, client bool) {
	t.Helper()
	defer c.Close()
	must(t, c.SetDeadline(time.Now().Add(2*time.Minute)))
	var out, in byte
	next := func(counter *byte, size int) []byte {
		b := make([]byte, size)
		for i := range b {
			b[i] = *counter
			*counter++
		}
		return b
	}
	burst := func(size, count int) {
		for _, sending := range []bool{client, !client} {
			for range count {
				if sending {
					_, err := c.Write(next(&out, size))
					must(t, err)
					continue
				}
				got := make([]byte, size)
				_, err := io.ReadFull(c, got)
				must(t, err)
				if !bytes.Equal(got, next(&in, size)) {
					t.Fatal("rstream's bytes arrived changed")
				}
			}
		}
	}
	burst(16, 1)
	for range l.iterations {
		burst(l.size, l.count)
	}
	if _, err := c.Read(make([]byte, 1)); err != io.EOF {
		t.Errorf("at rstream's shutdown, Read gave %v", err)
	}
}

// passed checks the output of rstream or udpong, which exit with 0 after some failures.
func passed(t *testing.T, output string) {
	t.Helper()
	if !strings.Contains(output, "custom") || strings.Contains(output, "failed") {
		t.Errorf("the program printed:\n%s", output)
	}
}

func TestRstream(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		p := providerFor(t, g)
		// The first load turns the rings over many times, and the second the credits.
		for i, l := range []load{{100_003, 5, 3}, {7, 500, 2}} {
			port := 7471 + i
			t.Run(fmt.Sprint(l.size, "/client"), func(t *testing.T) {
				server := g.Start(t, "rstream -b %s -p %d %s", g.Addr, port, l.flags())
				awaitListener(t, g, port)
				c, err := rsocket.Dial(t.Context(), p, fmt.Sprintf("%s:%d", g.Addr, port))
				must(t, err)
				l.play(t, c, true)
				passed(t, server.Success(t))
			})
			t.Run(fmt.Sprint(l.size, "/server"), func(t *testing.T) {
				listener, err := rsocket.Listen(t.Context(), p, fmt.Sprintf("%s:%d", g.Host, port))
				must(t, err)
				defer listener.Close()
				defer time.AfterFunc(time.Minute, func() { listener.Close() }).Stop()
				client := g.Start(t, "rstream -s %s -p %d %s", g.Host, port, l.flags())
				c, err := listener.Accept()
				must(t, err)
				l.play(t, c, false)
				passed(t, client.Success(t))
			})
		}
	})
}

// A message of udpong has its operation, a client's ID, a sequence number, a
// spare byte and a count. The server returns it, with the ID after a login and
// the count of echoes at the end.
const (
	pongLogin, pongStart, pongEcho, pongEnd = 0, 1, 3, 4

	pongs, pongSize = 100, 1000
)

func TestUdpong(t *testing.T) {
	g := lab.RXE(t)
	open := func(t *testing.T) net.PacketConn {
		c, err := rsocket.ListenPacket(t.Context(), providerFor(t, g), g.Host+":0")
		must(t, err)
		t.Cleanup(func() { c.Close() })
		return c
	}
	shim := filepath.Join(lab.TempDir(t), "self_ah.so") // its source says why
	if out, err := exec.Command("cc", "-shared", "-fPIC", "-o", shim, "testdata/self_ah.c", "-libverbs").CombinedOutput(); err != nil {
		t.Fatalf("compiling the shim for udpong: %v\n%s", err, out)
	}
	udpong := "env LD_PRELOAD=" + g.Install(t, shim) + " udpong"
	capture := g.Capture(t)

	t.Run("client", func(t *testing.T) {
		g.Start(t, "%s -b %s -p 7180 -T b", udpong, g.Addr)
		c := open(t)
		server := net.UDPAddrFromAddrPort(netip.AddrPortFrom(netip.MustParseAddr(g.Addr), 7180))
		var id, seq byte
		call := func(op byte, size int) []byte {
			seq++
			msg, reply := append([]byte{op, id, seq}, bytes.Repeat([]byte{seq}, size-3)...), make([]byte, 2048)
			for range 240 { // the server may not be up yet
				_, err := c.WriteTo(msg, server)
				must(t, err)
				must(t, c.SetReadDeadline(time.Now().Add(250*time.Millisecond)))
				n, from, err := c.ReadFrom(reply)
				for err == nil && reply[2] != seq {
					n, from, err = c.ReadFrom(reply)
				}
				if errors.Is(err, os.ErrDeadlineExceeded) {
					continue
				}
				must(t, err)
				if from.String() != server.String() || !bytes.Equal(reply[8:n], msg[8:]) {
					t.Fatalf("%d bytes to %v were answered by %d others from %v", size, server, n, from)
				}
				return reply
			}
			t.Fatal("udpong does not answer")
			return nil
		}
		id = call(pongLogin, 16)[1]
		call(pongStart, 16)
		for range pongs {
			call(pongEcho, pongSize)
		}
		if n := binary.BigEndian.Uint32(call(pongEnd, 16)[4:]); n < pongs {
			t.Errorf("udpong counted %d of %d echoes", n, pongs)
		}
	})

	t.Run("server", func(t *testing.T) {
		c := open(t)
		echoes := make(chan int, 1)
		go func() {
			count := 0
			for msg := make([]byte, 2048); ; {
				n, from, err := c.ReadFrom(msg)
				if err != nil {
					echoes <- count
					return
				}
				if msg[0] == pongEcho && n == pongSize {
					count++
				} else if msg[0] == pongEnd {
					binary.BigEndian.PutUint32(msg[4:], uint32(count))
				}
				_, _ = c.WriteTo(msg[:n], from) // udpong asks again
			}
		}()
		passed(t, g.Run(t, "timeout 60 %s -s %s -p %d -T e -C %d -S %d", udpong, g.Host, c.LocalAddr().(*net.UDPAddr).Port, pongs, pongSize))
		c.Close()
		if n := <-echoes; n < pongs {
			t.Errorf("%d of %d echoes arrived", n, pongs)
		}
	})

	// Only the first datagrams of each run may have gone by UDP.
	from := make(map[string]int)
	for _, row := range capture.Decode(t, "infiniband.bth.opcode == 100 && udp.length > 1000", "ip.src") {
		from[row[0]]++
	}
	if min(from[g.Host], from[g.Addr]) < 3*pongs/2 {
		t.Errorf("UD Sends by sender: %v, for %d echoes", from, 2*pongs)
	}
}
