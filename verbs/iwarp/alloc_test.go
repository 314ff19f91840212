//go:build linux && !race

package iwarp

import (
	"bytes"
	"runtime"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
)

func TestSteadyStateDoesNotAllocate(t *testing.T) {
	for name, cfg := range map[string]*Config{"Default": nil, "CRC": {CRC: true}, "FullSocket": {SocketBuffer: 64 << 10}} {
		p := New(cfg)
		client, server := pair(t, p, listen(t, p), verbs.QPConfig{})
		buf := make([]byte, 300_001)
		_, r := server.register(make([]byte, len(buf)), verbs.RemoteRead|verbs.RemoteWrite)
		recv := verbs.RecvWR{Buf: make([]byte, 64), Done: server.done}
		read := verbs.SendWR{Op: verbs.OpRead, Flags: verbs.Signaled, Done: client.done, SGL: [][]byte{make([]byte, len(buf))}, RemoteKey: r.Key, RemoteAddr: r.Addr}
		send := verbs.SendWR{Next: &read, Op: verbs.OpSend, SGL: [][]byte{buf[:64]}}
		write := verbs.SendWR{Next: &send, Op: verbs.OpWrite, SGL: [][]byte{buf}, RemoteKey: r.Key, RemoteAddr: r.Addr}
		allocs := testing.AllocsPerRun(200, func() {
			_, recvErr := server.PostRecv(&recv)
			_, sendErr := client.PostSend(&write)
			if recvErr != nil || sendErr != nil || (<-server.wcs).Status != verbs.StatusSuccess || (<-client.wcs).Status != verbs.StatusSuccess {
				t.Fatal(recvErr, sendErr, client.Err())
			}
		})
		if allocs != 0 {
			t.Errorf("%s: %v allocations for a Write, a Send and a Read", name, allocs)
		}
	}
}

func heap() int64 {
	runtime.GC() // twice, to empty the pools
	runtime.GC()
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc)
}

func TestIdleConnectionsHoldNoBuffers(t *testing.T) {
	const pairs = 100
	p, buf := New(nil), make([]byte, 1<<20)
	l := listen(t, p)
	before := heap()
	for range pairs {
		client, server := pair(t, p, l, verbs.QPConfig{})
		_, r := server.register(buf, verbs.RemoteRead)
		client.post(verbs.SendWR{Op: verbs.OpRead, Flags: verbs.Signaled, SGL: [][]byte{make([]byte, len(buf))}, RemoteKey: r.Key, RemoteAddr: r.Addr})
		client.expect(verbs.StatusSuccess)
	}
	each := (heap() - before) / (2 * pairs)
	t.Logf("%d bytes for each end", each)
	if each > 48<<10 {
		t.Errorf("an idle end holds %d bytes", each)
	}
}

func TestPeerThatStopsInAFrameHoldsLittle(t *testing.T) {
	const conns, limit = 20, 128 << 10
	data := pattern(1000)
	first, second := fpdu(header{op: opSend, msn: 1, last: true}, nil), fpdu(header{op: opSend, msn: 2, last: true}, data)
	var finish []func()
	before := heap()
	for i := range conns {
		qp, remote := open(t, New(&Config{CRC: true}))
		buf, cut := make([]byte, len(data)), 1+i*50
		qp.recv(nil)
		qp.recv(buf)
		remote.send(first, second[:cut])
		qp.expect(verbs.StatusSuccess)
		finish = append(finish, func() {
			remote.send(second[cut:])
			if qp.expect(verbs.StatusSuccess); !bytes.Equal(buf, data) {
				t.Errorf("a frame that paused at byte %d changed", cut)
			}
		})
	}
	for start := time.Now(); heap()-before > conns*limit; { // until the readers sleep
		if time.Since(start) > patience/2 {
			t.Fatalf("each connection holds %d bytes", (heap()-before)/conns)
		}
	}
	for _, f := range finish {
		f()
	}
}
