package bridge

import (
	"context"
	"net"
	"slices"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/service"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/drc"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// handler returns what all listeners give their calls to. From the outside in,
// that is the reply cache, the routes, the search for MOUNT, the check of
// NFSv4, the watch for stalls, and the gateway to the server.
func (b *bridge) handler() xprt.Handler {
	bind := binding{nfsbind.New(&b.nfs)}
	toTCP := func(addr string, dial func(context.Context, string) (net.Conn, error)) *stream.ToTCP {
		g := &stream.ToTCP{Addr: addr, Dial: dial, Binding: bind, MaxMessage: b.RDMA.MaxMessage, Logger: b.TCP.Telemetry.Logger}
		b.gateways = append(b.gateways, g)
		return g
	}

	var h xprt.Handler
	if b.to.Provider == nil {
		g := toTCP(b.to.Addr, b.dial)
		g.TLS = b.tls
		g.DisconnectAll = true // a mount on the TCP side must ride out a restart of the server too
		h = g
	} else {
		g := &stream.ToRDMA{Provider: b.to.Provider, Addr: b.to.Addr, Config: b.client, Binding: bind, MaxReply: b.maxReply}
		b.gateways, b.toRDMA = append(b.gateways, g), g
		h = g
	}
	h = &versionCheck{next: b.watch.count(h)}

	routes := map[uint32]xprt.Handler{cli.MountProgram: mountSearch{h, toTCP(hostOf(b.to.Addr), b.dialMountd)}}
	for program, r := range b.routes {
		routes[program] = toTCP(r.addr, b.dial)
	}
	h = stream.Route(h, routes)

	// The server's own cache cannot know a repeated call, which reaches it from a
	// new port. Only an RDMA server behind TCP clients needs no help: it ignores ports.
	hasRDMA := slices.ContainsFunc(b.Listen, service.Endpoint.IsRDMA)
	if hasRDMA && !b.noCache {
		h = drc.New(h, &drc.Config{Filter: nfsbind.NonIdempotent, MeterProvider: b.RDMA.Telemetry.MeterProvider})
	}
	return h
}

// A mountSearch gives a MOUNT call to the server, and to the server's mountd if
// the server says that it has no such program. The server comes first because a
// host's rpcbind may name the mountd of another NFS server on that host.
type mountSearch struct{ server, mountd xprt.Handler }

func (m mountSearch) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	m.server.ServeRPC(ctx, req, resp)
	// An RDMA client is disconnected when an onward connection of its ends, and
	// mountd closes idle ones. Linux sends MOUNT over TCP in any case.
	if stat, _, ok := accepted(resp.Msg); !ok || stat != rpcmsg.ProgUnavail || req.Conn != nil {
		return
	}
	var second xprt.Response
	m.mountd.ServeRPC(ctx, req, &second)
	if stat, _, ok := accepted(second.Msg); ok && stat == rpcmsg.SystemErr {
		release(&second) // the reason is in the log, and PROG_UNAVAIL says more to the client
		return
	}
	release(resp)
	resp.Msg, resp.Payloads, resp.Done = second.Msg, second.Payloads, second.Done
}

// accepted returns the accept_stat and the results of a reply, if it has those.
func accepted(reply []byte) (stat uint32, results []byte, ok bool) {
	var h rpcmsg.Reply
	n, err := h.Parse(reply)
	if err != nil || h.Denied {
		return 0, nil, false
	}
	return h.Stat, reply[n:], true
}

// release gives back the buffers of a response that will not be sent.
func release(resp *xprt.Response) {
	if resp.Done != nil {
		resp.Done()
	}
}
