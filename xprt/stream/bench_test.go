package stream_test

import (
	"fmt"
	"net"
	"testing"

	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// serveOneReply answers every call on one connection with reply, and allocates nothing.
func serveOneReply(l net.Listener, reply []byte) {
	c, err := l.Accept()
	if err != nil {
		return
	}
	defer c.Close()
	mark := record.Mark(len(reply))
	out := append(mark[:], reply...)
	for r := record.NewReader(c, 1<<16); err == nil; {
		var call *record.Buffer
		if call, err = r.Next(); err == nil {
			call.Release()
			_, err = c.Write(out)
		}
	}
}

// reader returns a function that makes one READ through a lane.
func reader(t testing.TB, size int) func() {
	f := newFabric(t)
	go serveOneReply(f.listen(t, &stream.Config{Binding: nfsbind.New(nil)}), answer(read(1, size)))
	c, ctx := f.dial(t, nil), t.Context()
	call := &xprt.Call{Msg: read(1, size), Sinks: [][]byte{make([]byte, size)}}
	return func() {
		reply := must(c.RoundTrip(ctx, call))
		if data, _, err := reply.Payload(0, readHeader-4); err != nil || len(data) != size {
			t.Fatalf("got %d bytes, %v", len(data), err)
		}
		reply.Release()
	}
}

func TestLaneAllocatesNothing(t *testing.T) {
	for _, size := range []int{100, 65536} {
		call := reader(t, size)
		testing.AllocsPerRun(100, call) // The send queues make their requests as they first need them.
		// The race detector makes sync.Pool drop items.
		if n := testing.AllocsPerRun(200, call); n != 0 && !race.Enabled {
			t.Errorf("a READ of %d bytes takes %v allocations", size, n)
		}
	}
}

func BenchmarkLane(b *testing.B) {
	for _, size := range []int{0, 4096, 1 << 20} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			read := reader(b, size)
			b.SetBytes(int64(size))
			b.ReportAllocs()
			for b.Loop() {
				read()
			}
		})
	}
}
