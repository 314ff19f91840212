//go:build lab

package mount_test

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/integration/internal/nfsmount"
	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/drc"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

func TestMountOutlivesBridge(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		for _, c := range []struct {
			options string
			signal  syscall.Signal
		}{{"vers=3", syscall.SIGKILL}, {"vers=4.1", syscall.SIGTERM}} {
			t.Run(c.options+","+c.signal.String(), func(t *testing.T) {
				bridge := bridgeToKnfsd(t, g)
				dir := nfsmount.ExportDir(t, g)
				m := mountBridge(t, g, c.options, dir)
				defer m.Unmount(t) // while the second bridge runs
				load := m.Start(t, `
					head -c 2000003 /dev/urandom >/run/source
					while [ -z "$last" ]; do
						[ ! -e `+dir+`/stop ] || last=1
						dd if=/run/source of=file bs=300001 oflag=direct status=none
						cmp /run/source `+dir+`/file
						dd if=file bs=300001 iflag=direct status=none | cmp /run/source
						echo copied
					done`)
				load.WaitFor(t, "copied")
				bridge.Signal(t, c.signal)
				if out, status := bridge.Wait(t); c.signal == syscall.SIGTERM && status != 0 {
					t.Errorf("the bridge ended with status %d:\n%s", status, out)
				}
				bridgeToKnfsd(t, g)
				g.Run(t, "touch %s/stop", dir)
				load.Success(t)
				if s := m.Stats(t); s.Connects < 2 || s.BadReplies != 0 {
					t.Errorf("mountstats has %+v; want a second connect and no bad reply", s)
				}
			})
		}
	})
}

func isRemove(call []byte) bool {
	const nfsProgram, remove3 = 100003, 12
	return len(call) >= 24 && binary.BigEndian.Uint32(call[12:]) == nfsProgram && binary.BigEndian.Uint32(call[20:]) == remove3
}

// knfsdRemoves returns how many NFSv3 REMOVE calls have reached knfsd.
func knfsdRemoves(t *testing.T, g *lab.Guest) int {
	t.Helper()
	n, err := strconv.Atoi(g.Run(t, `awk '$1 == "proc3" { print $15 }' /proc/net/rpc/nfsd`))
	if err != nil {
		t.Fatal(err)
	}
	return n
}

// The connection ends after the REMOVE has run and before its reply leaves.
func TestLostReply(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		for _, c := range []struct {
			name     string
			wrap     func(xprt.Handler) xprt.Handler
			arrivals int // at knfsd
		}{
			{"Cache", func(h xprt.Handler) xprt.Handler { return drc.New(h, &drc.Config{Filter: nfsbind.NonIdempotent}) }, 1},
			{"NoCache", func(h xprt.Handler) xprt.Handler { return h }, 2},
		} {
			t.Run(c.name, func(t *testing.T) {
				gateway := &stream.ToTCP{Addr: net.JoinHostPort(g.Addr, "2049"), Binding: nfsbind.New(nil)}
				t.Cleanup(func() { _ = gateway.Close() })
				handler := c.wrap(gateway)
				var sent atomic.Int32
				server := &xprt.Server{Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
					handler.ServeRPC(ctx, req, resp)
					if isRemove(req.Msg) && sent.Add(1) == 1 {
						_ = req.Conn.Close()
						<-req.Conn.Context().Done()
					}
				})}
				l := listen(t, g)
				serve(t, func() error { return server.Serve(l) }, server.Close)

				m := mountBridge(t, g, "vers=3", nfsmount.ExportDir(t, g))
				before := knfsdRemoves(t, g)
				out, status := m.Start(t, "touch file; rm file").Wait(t)
				arrivals := knfsdRemoves(t, g) - before
				if sent.Load() != 2 || arrivals != c.arrivals {
					t.Errorf("REMOVE was sent %d times and reached knfsd %d, want 2 and %d", sent.Load(), arrivals, c.arrivals)
				}
				// A repeat that reaches knfsd is left to its cache, which knows it only if
				// the gateway has got its old port back.
				if arrivals == 1 && status != 0 {
					t.Errorf("rm gave status %d: %s", status, out)
				}
			})
		}
	})
}

// The connection ends while the bridge still waits for the REMOVE's reply.
func TestLateReply(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		relay := listenTCP(t, g, 0)
		holding, release := make(chan struct{}), make(chan struct{})
		hold := sync.OnceFunc(func() {
			close(holding)
			select {
			case <-release:
			case <-t.Context().Done():
			}
		})
		go relayCalls(relay, net.JoinHostPort(g.Addr, "2049"), func(call []byte) {
			if isRemove(call) {
				hold()
			}
		})
		startBridge(t, g, "rdma://"+g.Host, "tcp://"+relay.Addr().String())

		m := mountBridge(t, g, "vers=3", nfsmount.ExportDir(t, g))
		m.Run(t, "touch file")
		before := knfsdRemoves(t, g)
		rm := m.Start(t, "rm file")
		select {
		case <-holding:
		case <-time.After(time.Minute):
			t.Fatal("no REMOVE has reached the relay")
		}
		g.Run(t, "relink")
		for start := time.Now(); m.Stats(t).Connects < 2; {
			if time.Since(start) > time.Minute {
				t.Fatal("the client does not reconnect")
			}
		}
		close(release)
		rm.Success(t)
		if runs := knfsdRemoves(t, g) - before; runs != 1 {
			t.Errorf("REMOVE ran %d times", runs)
		}
	})
}

// relayCalls passes the connections of l on to addr, and shows each call to before first.
func relayCalls(l net.Listener, addr string, before func(call []byte)) {
	for {
		client, err := l.Accept()
		if err != nil {
			return
		}
		go func() {
			defer client.Close()
			server, err := net.Dial("tcp", addr)
			if err != nil {
				return
			}
			defer server.Close()
			go func() { _, _ = io.Copy(client, server) }()
			for calls := record.NewReader(client, 2<<20); ; {
				call, err := calls.Next()
				if err != nil {
					return
				}
				before(call.B)
				if record.Write(server, call.B) != nil {
					return
				}
			}
		}()
	}
}
