//go:build ibv && cgo && linux

package ibv

import (
	"bytes"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xprtrdma/xprtrdma/internal/testkit/standin"
	"github.com/xprtrdma/xprtrdma/verbs"
)

// A chunk is a buffer that has been offered as an RPC offers it.
type chunk struct {
	verbs.MR
	verbs.Region
}

func (e *end) offer(buf []byte, access verbs.Access) chunk {
	e.t.Helper()
	m, err := e.AllocMR()
	must(e.t, err)
	r, err := m.Map(buf, access|verbs.MayCopy)
	must(e.t, err)
	e.do(&verbs.SendWR{Op: verbs.OpRegMR, MR: m})
	return chunk{m, r}
}

// ping returns once the peer has what was posted before.
func (e *end) ping(peer *end) {
	peer.receive(nil)
	e.do(&verbs.SendWR{})
	peer.wait()
}

// However a copied sink's key ends, the buffer then has the peer's bytes and its own
// old ones, and nothing touches it afterwards.
func TestCopiedSink(t *testing.T) {
	endings := map[string]func(client, server *end, c chunk){
		"LOCAL_INV": func(client, _ *end, c chunk) { client.do(&verbs.SendWR{Op: verbs.OpLocalInv, MR: c.MR}) },
		"Close":     func(_, _ *end, c chunk) { c.Close() },
		"teardown":  func(client, _ *end, _ chunk) { client.Close() },
		"flushed LOCAL_INV": func(client, _ *end, c chunk) {
			client.Disconnect(nil)
			client.post(&verbs.SendWR{Op: verbs.OpLocalInv, MR: c.MR})
			<-client.wcs
		},
		"Send With Invalidate": func(client, server *end, c chunk) {
			if !client.Info().Caps.RemoteInvalidation {
				client.t.Skip("no windows")
			}
			client.receive(nil)
			server.do(&verbs.SendWR{Op: verbs.OpSendWithInv, InvalidateKey: c.Key})
			client.wait()
		},
	}
	eachMode(t, func(t *testing.T, d target, p *Provider) {
		for name, invalidate := range endings {
			t.Run(name, func(t *testing.T) {
				client, server := connect(t, p, d.anyPort(), d.host)
				sink, written := randomize(make([]byte, 50_000)), randomize(make([]byte, 20_001))
				want := append(bytes.Clone(written), sink[len(written):]...)
				c := client.offer(sink, verbs.RemoteWrite)
				server.do(rdma(verbs.OpWrite, c.Region, written))
				server.ping(client)
				if invalidate(client, server, c); !c.Copied || !bytes.Equal(sink, want) {
					t.Fatalf("copied: %t; the bytes are right: %t", c.Copied, bytes.Equal(sink, want))
				}
				copy(want, randomize(sink))
				server.post(rdma(verbs.OpWrite, c.Region, written)) // which may end the connection
				server.Close()
				c.Unmap()
				client.Close()
				if !bytes.Equal(sink, want) {
					t.Error("the buffer changed after its key had ended")
				}
			})
		}
	})
}

// After a Detach the peer carries on with the copies, and reaches neither the buffers
// nor the chunks of later calls.
func TestDetachSparesTheConnection(t *testing.T) {
	eachMode(t, func(t *testing.T, d target, p *Provider) {
		client, server := connect(t, p, d.anyPort(), d.host)
		for _, size := range []int{1, 4096, maxCopy} {
			source, sink := randomize(make([]byte, size)), make([]byte, size)
			offered := bytes.Clone(source)
			readable, writable := client.offer(source, verbs.RemoteRead), client.offer(sink, verbs.RemoteWrite)
			for _, c := range []chunk{readable, writable} {
				client.do(&verbs.SendWR{Op: verbs.OpLocalInv, Flags: verbs.Detach, MR: c.MR})
			}
			clear(source)
			nextSink := make([]byte, size)
			client.offer(source, verbs.RemoteRead)
			next := client.offer(nextSink, verbs.RemoteWrite)

			late := make([]byte, size)
			server.do(rdma(verbs.OpRead, readable.Region, late))
			server.do(rdma(verbs.OpWrite, writable.Region, bytes.Repeat([]byte{1}, size)))
			server.ping(client)
			readable.Unmap()
			writable.Unmap()
			client.do(&verbs.SendWR{Op: verbs.OpLocalInv, MR: next.MR})
			if !bytes.Equal(late, offered) || !bytes.Equal(sink, source) || !bytes.Equal(nextSink, source) {
				t.Errorf("%d bytes: a late access reached something other than its copy", size)
			}
			must(t, client.Err())
		}
	})
}

// With the key of one copy, a peer finds nothing but what was meant for it.
func TestCopiesStayWithTheirConnection(t *testing.T) {
	const size, secret = 4096, 0xa5
	secrets := func() []byte { return bytes.Repeat([]byte{secret}, size) }
	eachMode(t, func(t *testing.T, d target, p *Provider) {
		refused := func(what string, e *end, r verbs.Region) {
			t.Helper()
			wr := rdma(verbs.OpRead, r, make([]byte, size))
			wr.Flags = verbs.Signaled
			if e.post(wr); (<-e.wcs).Status == verbs.StatusSuccess {
				t.Errorf("%s can be read", what)
			}
		}
		client, server := connect(t, p, d.anyPort(), d.host)
		other, otherServer := connect(t, p, d.anyPort(), d.host)
		refused("another connection's copy", otherServer, client.offer(secrets(), verbs.RemoteRead).Region)
		other.Close()

		// The memory of a connection that has closed goes to the next.
		other, _ = connect(t, p, d.anyPort(), d.host)
		for range 2 * minBlock / size {
			other.offer(secrets(), verbs.RemoteRead)
		}
		other.Close()
		other, otherServer = connect(t, p, d.anyPort(), d.host)
		c := other.offer(make([]byte, size), verbs.RemoteRead)
		if b := c.MR.(*mr).block; b != nil {
			all := make([]byte, len(b.reg.backing))
			otherServer.do(rdma(verbs.OpRead, verbs.Region{Key: c.Key, Addr: uint64(address(b.reg.backing))}, all))
			if bytes.IndexByte(all, secret) >= 0 {
				t.Error("a new block has the bytes of an earlier connection")
			}
		}
		refused("the old content of a sink", server, client.offer(secrets(), verbs.RemoteWrite).Region)
	})
}

func mapAnonymous(t *testing.T, size int) []byte {
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	must(t, err)
	t.Cleanup(func() { must(t, unix.Munmap(mem)) })
	return mem
}

// Linux will not pin a mapped file for writing, so it is copied at any size.
func TestMappedFile(t *testing.T) {
	findStandIn(t)
	eachMode(t, func(t *testing.T, d target, p *Provider) {
		file, data := mapAnonymous(t, 1<<20), make([]byte, 1<<20)
		standin.Charge(t, standin.Costs{File: file})
		for _, registered := range []bool{false, true} {
			if registered {
				must(t, Register(file))
				defer Unregister(file)
			}
			client, server := connect(t, p, d.anyPort(), d.host)
			check := func(how string) {
				t.Helper()
				if !bytes.Equal(file, data) {
					t.Errorf("%s, registered %t: the bytes differ", how, registered)
				}
				randomize(data)
			}
			server.do(rdma(verbs.OpRead, client.offer(randomize(file), verbs.RemoteRead).Region, data))
			check("as a Read chunk")
			c := client.offer(file, verbs.RemoteWrite)
			server.do(rdma(verbs.OpWrite, c.Region, data))
			client.do(&verbs.SendWR{Op: verbs.OpLocalInv, MR: c.MR})
			check("as a Write chunk")
			r := server.expose(data, verbs.RemoteRead|verbs.RemoteWrite)
			client.do(rdma(verbs.OpWrite, r, file))
			check("as the source of a Write")
			client.do(rdma(verbs.OpRead, r, file))
			check("as the sink of a Read")
		}
	})
}

func TestRegister(t *testing.T) {
	findStandIn(t)
	eachMode(t, func(t *testing.T, d target, p *Provider) {
		mem, sink := randomize(mapAnonymous(t, 4<<20)), make([]byte, 1<<20)
		client, server := connect(t, p, d.anyPort(), d.host)
		r := server.expose(sink, verbs.RemoteWrite)
		must(t, Register(mem))
		wantError(t, Register(mem[4096:8192]), verbs.ErrInvalidRequest, "registered already")
		wantError(t, Register(alloc(t, p, 64)), verbs.ErrInvalidRequest, "Alloc")
		p.Free(mem)
		Unregister(mem[4096:])

		before := standin.Count()
		for part := range slices.Chunk(mem, len(sink)) {
			if client.do(rdma(verbs.OpWrite, r, part)); !bytes.Equal(part, sink) {
				t.Error("the bytes differ")
			}
			if client.Info().Registration == "windows" {
				client.offer(part, verbs.RemoteWrite).Close()
			}
		}
		Unregister(mem)
		if now := standin.Count(); now.Regs-before.Regs != 1 || now.MRBytes != before.MRBytes {
			t.Errorf("%d registrations, of which %d bytes are left; want 1 and 0", now.Regs-before.Regs, now.MRBytes-before.MRBytes)
		}
	})
}
