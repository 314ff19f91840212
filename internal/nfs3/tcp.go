package nfs3

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/internal/reserved"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// maxRecord allows for a long list of exports.
const maxRecord = 1 << 20

// A tcpConn carries calls that have no payloads, one at a time.
type tcpConn struct {
	net.Conn
	records *record.Reader
}

func dialTCP(ctx context.Context, source netip.Addr, server netip.AddrPort, tryReserved bool) (*tcpConn, error) {
	var conn net.Conn
	err := reserved.ErrNoPort
	if tryReserved {
		conn, err = reserved.Dial(ctx, source, server.String())
	}
	if errors.Is(err, reserved.ErrNoPort) {
		d := net.Dialer{LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(source, 0))}
		conn, err = d.DialContext(ctx, "tcp", server.String())
	}
	if op, ok := errors.AsType[*net.OpError](err); ok {
		err = op.Err
	}
	if err != nil {
		return nil, fmt.Errorf("TCP %v: %w", server, err)
	}
	if tcp, ok := conn.(*net.TCPConn); ok && tryReserved {
		_ = tcp.SetLinger(0) // spares a scarce port its TIME_WAIT, where that works
	}
	return &tcpConn{conn, record.NewReader(conn, maxRecord)}, nil
}

func (c *tcpConn) RoundTrip(ctx context.Context, call *xprt.Call) (*xprt.Reply, error) {
	defer context.AfterFunc(ctx, func() { _ = c.SetDeadline(time.Unix(1, 0)) })()
	var reply *record.Buffer
	err := record.Write(c.Conn, call.Msg)
	if err == nil {
		reply, err = c.records.Next()
	}
	switch {
	case err != nil && ctx.Err() != nil:
		return nil, ctx.Err()
	case err == io.EOF:
		return nil, errors.New("the server hung up without a reply")
	case err != nil:
		return nil, err
	case len(reply.B) < 4 || [4]byte(reply.B) != [4]byte(call.Msg):
		return nil, fmt.Errorf("%w: it has another call's XID", xprt.ErrBadReply)
	}
	return &xprt.Reply{Msg: reply.B}, nil
}
