package nfstest

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
)

// A cuttableListener can end the connections that it has accepted.
type cuttableListener struct {
	net.Listener
	mu    sync.Mutex
	conns []net.Conn
}

func (l *cuttableListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.conns = append(l.conns, conn)
	}
	return conn, err
}

func (l *cuttableListener) cut() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, conn := range l.conns {
		_ = conn.(*net.TCPConn).SetLinger(0) // It may be closed already.
		conn.Close()
	}
	l.conns = nil
}

// A portCache is a reply cache that knows a repeat only from the same port, as
// Linux's does on TCP. It forgets nothing.
type portCache struct {
	handler xprt.Handler
	calls   sync.Map // from portKey to *cachedCall
}

type portKey struct {
	from netip.AddrPort
	xid  [4]byte
}

type cachedCall struct {
	once  sync.Once
	reply []byte
}

func (p *portCache) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	if !changes3(req) {
		p.handler.ServeRPC(ctx, req, resp)
		return
	}
	entry, _ := p.calls.LoadOrStore(portKey{req.RemoteAddr, [4]byte(req.Msg)}, new(cachedCall))
	c := entry.(*cachedCall)
	c.once.Do(func() {
		p.handler.ServeRPC(ctx, req, resp)
		c.reply = slices.Clone(resp.Msg)
	})
	resp.Msg = append(resp.Msg[:0], c.reply...)
}

// changes3 reports whether a call needs a reply cache. Version 4.1 has its slots.
func changes3(req *xprt.Request) bool {
	return rpcmsg.MethodOf(req.Msg).Version == 3 && nfsbind.NonIdempotent(req)
}
