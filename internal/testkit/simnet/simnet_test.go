package simnet

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"
	"reflect"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/packetio"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
)

const sender, receiver = "192.0.2.1", "192.0.2.2"

func open(t *testing.T, n *Network, addr string) packetio.Socket {
	s, err := n.Host(addr).Open(netip.MustParseAddr(addr), 1<<24)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func send(t *testing.T, s packetio.Socket, b []byte) {
	m := packetio.Message{To: netip.MustParseAddr(receiver), End: 1, Bytes: len(b), Segment: len(b)}
	if _, err := s.Write(&packetio.Batch{Buffers: [][]byte{b}, Messages: []packetio.Message{m}}); err != nil {
		t.Fatal(err)
	}
}

// run sends numbered packets and returns those that arrive.
func run(t *testing.T, cfg Config) (arrived [][]byte, stats Stats) {
	bubble.Test(t, func(t *testing.T) {
		n := New(cfg)
		from, to := open(t, n, sender), open(t, n, receiver)
		for i := range uint64(2000) {
			send(t, from, binary.BigEndian.AppendUint64(nil, i))
		}
		time.AfterFunc(time.Minute, func() { to.Close() })
		for batch, err := to.Read(nil); err == nil; batch, err = to.Read(nil) {
			for _, d := range batch {
				arrived = append(arrived, d.Data)
			}
		}
		stats = n.Stats()
	})
	return arrived, stats
}

func TestSeedDecidesEverything(t *testing.T) {
	cfg := Config{Seed: 1, Faults: Faults{Loss: 0.1, Duplicate: 0.1, Reorder: 0.1, Corrupt: 0.1, Delay: time.Millisecond}}
	first, s := run(t, cfg)
	if again, _ := run(t, cfg); !reflect.DeepEqual(first, again) {
		t.Error("one seed gave two runs")
	}
	cfg.Seed++
	if other, _ := run(t, cfg); reflect.DeepEqual(first, other) {
		t.Error("two seeds gave one run")
	}
	if len(first) != s.Sent-s.Lost-s.Corrupted+s.Undetected+s.Duplicated || slices.IsSortedFunc(first, bytes.Compare) {
		t.Errorf("%d packets arrived, with %+v", len(first), s)
	}
	if min(s.Lost, s.Duplicated, s.Reordered, s.Corrupted) < 100 || s.Undetected == 0 || s.Undetected > s.Corrupted/3 {
		t.Errorf("%+v", s)
	}
}

func TestJitterKeepsTheOrder(t *testing.T) {
	got, _ := run(t, Config{Faults: Faults{Jitter: time.Second}})
	if len(got) != 2000 || !slices.IsSortedFunc(got, bytes.Compare) {
		t.Errorf("%d packets, or out of order", len(got))
	}
}

func TestClosedPortAnswersAfterARoundTrip(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		n := New(Config{Faults: Faults{Delay: time.Second}})
		n.Host(receiver)
		s, start := open(t, n, sender), time.Now()
		send(t, s, []byte("ping"))
		got, _ := s.Read(nil)
		if !errors.Is(got[0].Err, syscall.ECONNREFUSED) || time.Since(start) != 2*time.Second {
			t.Errorf("%+v after %v", got, time.Since(start))
		}
	})
}
