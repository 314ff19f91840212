//go:build ibv && cgo && linux

package ibv

import (
	"bytes"
	"errors"
	"runtime"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/standin"
	"github.com/xprtrdma/xprtrdma/verbs"
)

// neighbours opens connections until two clients share a poller, and returns those
// with their servers.
func neighbours(t *testing.T, d target) (clients, servers [2]*end) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	p := New(nil)
	for range 4 * minGroups {
		clients[0], servers[0] = clients[1], servers[1]
		clients[1], servers[1] = connect(t, p, d.anyPort(), d.host)
		if clients[0] != nil && clients[0].QP.(*qp).group == clients[1].QP.(*qp).group {
			return clients, servers
		}
	}
	t.Fatal("no two connections share a poller")
	return clients, servers
}

// What befalls one member of a group costs the others nothing.
func TestNeighboursCarryOn(t *testing.T) {
	clients, servers := neighbours(t, findTarget(t))
	handle := func(f func()) {
		entered := make(chan struct{})
		_, err := clients[0].PostRecv(&verbs.RecvWR{Done: func(*verbs.WC) { close(entered); f() }})
		must(t, err)
		servers[0].do(&verbs.SendWR{})
		<-entered
		servers[1].ping(clients[1])
	}
	for range 3 {
		release := make(chan struct{})
		handle(func() { <-release })
		close(release)
		for range 3 { // which makes it fast again
			servers[0].ping(clients[0])
		}
	}
	handle(runtime.Goexit)
	servers[0].ping(clients[0])

	for range defaultDepth {
		clients[0].receive(nil)
	}
	clients[1].receive(nil)
	must(t, clients[0].Close())
	servers[1].do(&verbs.SendWR{})
	if clients[1].wait(); len(clients[1].wcs) > 0 || len(clients[0].wcs) != defaultDepth {
		t.Errorf("the closed queue pair had %d flushes, and its neighbour %d", len(clients[0].wcs), len(clients[1].wcs))
	}
}

// The provider's send queue may be far deeper than the device's.
func TestSendQueueBeyondTheDevice(t *testing.T) {
	const depth = 3 * deepQueue
	d := findTarget(t)
	client, server := connectWith(t, New(nil), d.anyPort(), d.host, verbs.QPConfig{SendDepth: depth})
	source, sink := randomize(make([]byte, depth)), make([]byte, depth)
	r := client.expose(sink, verbs.RemoteWrite)
	for i := range depth - 1 {
		wr := rdma(verbs.OpWrite, r, source[i:i+2])
		wr.RemoteAddr, wr.Flags = r.Addr+uint64(i), verbs.Deferred
		server.post(wr)
	}
	if server.ping(client); !bytes.Equal(source, sink) {
		t.Error("the bytes differ")
	}
}

func TestServersShareADomain(t *testing.T) {
	findStandIn(t)
	eachMode(t, func(t *testing.T, d target, p *Provider) {
		domains := make(map[*domain]bool)
		for range 3 {
			_, server := connectWith(t, p, d.anyPort(), d.host, verbs.QPConfig{NoKeys: true})
			domains[server.QP.(*qp).domain] = true
			_, err := server.AllocMR()
			wantError(t, err, verbs.ErrInvalidRequest, "NoKeys")
		}
		// On an iWARP card the sink of a Read has a key.
		if (len(domains) == 1) == d.iwarp {
			t.Errorf("3 connections have %d domains", len(domains))
		}
	})
}

// Under a limit that the process cannot read, Reads and Writes of any size go in pieces.
func TestTransfersLargerThanTheLimit(t *testing.T) {
	findStandIn(t)
	eachMode(t, func(t *testing.T, d target, p *Provider) {
		const size = 3<<20 + 5
		remote := make([]byte, size)
		buffers := [][]byte{make([]byte, size), alloc(t, p, size)}
		client, server := connect(t, p, d.anyPort(), d.host)
		r := client.expose(remote, verbs.RemoteRead|verbs.RemoteWrite)
		pinned := standin.Count()
		for _, room := range []int{20 << 10, 1 << 20} {
			standin.Charge(t, standin.Costs{Memlock: int(pinned.MRBytes+pinned.QueueBytes) + room})
			for _, local := range buffers {
				wr := rdma(verbs.OpWrite, r, nil)
				wr.SGL = [][]byte{randomize(local)[:777], local[777:]}
				if wc := server.do(wr); wc.Len != size || !bytes.Equal(local, remote) {
					t.Errorf("a Write moved %d bytes; they are right: %t", wc.Len, bytes.Equal(local, remote))
				}
				randomize(remote)
				if server.do(rdma(verbs.OpRead, r, local)); !bytes.Equal(local, remote) {
					t.Error("a Read's bytes differ")
				}
			}
		}
	})
}

func TestMapWaitsForRoom(t *testing.T) {
	findStandIn(t)
	eachMode(t, func(t *testing.T, d target, p *Provider) {
		LimitMemlock(t, 8<<20, false)
		client, _ := connect(t, p, d.anyPort(), d.host)
		first, buf := client.offer(make([]byte, 5<<20), verbs.RemoteWrite), make([]byte, 5<<20)
		m, err := client.AllocMR()
		must(t, err)
		_, err = m.Map(buf[:maxCopy+1], verbs.RemoteWrite|verbs.MayCopy|verbs.NoWait)
		wantError(t, err, verbs.ErrWouldBlock)
		_, err = m.Map(buf, verbs.RemoteWrite)
		wantError(t, err, verbs.ErrWouldBlock)
		wantError(t, err, syscall.ENOMEM)
		go first.Close()
		for errors.Is(err, verbs.ErrWouldBlock) {
			_, err = m.Map(buf, verbs.RemoteWrite)
		}
		must(t, err)
	})
}

// However slowly the driver deregisters, a connection has at most maxTrash dead
// registrations beyond one for each buffer in use.
func TestSlowDriver(t *testing.T) {
	const callers, size = 8, 1 << 20
	findStandIn(t)
	eachMode(t, func(t *testing.T, d target, p *Provider) {
		client, _ := connect(t, p, d.anyPort(), d.host)
		standin.Charge(t, standin.Costs{Wait: 200 * time.Microsecond})
		before := standin.Count().PeakBytes
		var group sync.WaitGroup
		for range callers {
			m, err := client.AllocMR()
			must(t, err)
			group.Go(func() {
				buf, done := make([]byte, size), make(chan struct{})
				for range 20 {
					_, err1 := m.Map(buf, verbs.RemoteWrite)
					_, err2 := client.PostSend(&verbs.SendWR{Op: verbs.OpRegMR, MR: m, Next: &verbs.SendWR{
						Op: verbs.OpLocalInv, MR: m, Flags: verbs.Signaled, Done: func(*verbs.WC) { done <- struct{}{} },
					}})
					if err := errors.Join(err1, err2); err != nil {
						t.Error(err)
						return
					}
					<-done
				}
			})
		}
		group.Wait()
		if peak := standin.Count().PeakBytes - before; peak > int64((callers+maxTrash)*(size+pageSize)) {
			t.Errorf("%d callers had %d KiB pinned", callers, peak>>10)
		}
	})
}
