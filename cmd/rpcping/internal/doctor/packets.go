package doctor

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

// probeSize is more than a jumbo frame.
const probeSize = 16 << 10

const packetCure = "a new connection works, and the one that had the large message is stuck, so the path loses large packets: " +
	"give every link on the way the same MTU, or lower it on both hosts (ip link set DEV mtu 1500)"

// checkPackets moves full-size packets each way, by calls that change nothing.
func (p *peer) checkPackets(ctx context.Context) error {
	if err := p.checkPacketsOut(ctx); err != nil {
		return err
	}
	return p.checkPacketsIn(ctx)
}

// checkPacketsOut sends a NULL call with bytes after it, which servers ignore or
// refuse. Some servers drop a long call and one crashes on it, so unless the user
// asks or the server is our own, the call is only as long as fits inline.
func (p *peer) checkPacketsOut(ctx context.Context) error {
	const check, transportHeader = "packets out", 28
	long, size := p.longCall || p.testProgram, p.info.InlineSend-transportHeader
	if long {
		size = max(probeSize, p.info.InlineSend)
	}
	err := p.null(ctx, p.client, size)
	f := finding{Check: check, Verdict: good}
	switch {
	case errors.Is(err, xprt.ErrChunk):
		f.Verdict, f.Text = neutral, "not tested: the server takes no long call"
	case err != nil:
		return p.fail(ctx, check, err, p.whyLost(ctx, err))
	case long:
		f.Text = fmt.Sprintf("full-size ones pass: it fetched %s by RDMA Read", units.ExactSize(size))
	case p.info.Verbs.MTU > 0 && p.info.InlineSend >= p.info.Verbs.MTU:
		f.Text = fmt.Sprintf("full-size ones pass: it took a Send of %d bytes", p.info.InlineSend)
	default:
		f.Verdict, f.Text = neutral, fmt.Sprintf("it took a Send of %d bytes; --long-call tries more", p.info.InlineSend)
	}
	p.add(f)
	return nil
}

// null makes a NULL call that is filled up to size bytes. Any reply will do.
func (p *peer) null(ctx context.Context, c *cli.MeteredClient, size int) error {
	header := rpcmsg.Call{XID: c.NextXID(), Method: rpcmsg.Method{Program: cli.NFSProgram, Version: 3}}
	msg := header.Append(nil)
	msg = append(msg, make([]byte, max(size-len(msg), 0))...)
	reply, err := c.RoundTrip(ctx, &xprt.Call{Msg: msg, Deadline: time.Now().Add(p.Timeout)})
	if err == nil {
		reply.Release()
	}
	return err
}

// whyLost finds out whether the server or the path is to blame for a large call's
// failure. A connection delivers in order, so a packet that the path keeps losing
// holds up all that follows on it, and nothing on another connection.
func (p *peer) whyLost(ctx context.Context, err error) (cure string) {
	const seeLog = "see the server's log"
	// sameConnection is false too if the lost call holds the only credit.
	sameConnection := func() bool {
		conns := p.client.Conns()
		return len(conns) == 1 && conns[0].Verbs.LocalAddr == p.info.Verbs.LocalAddr && conns[0].Credits > 1
	}
	timedOut := errors.Is(err, context.DeadlineExceeded)
	canCompare := sameConnection()
	if canCompare && p.null(ctx, p.client, 0) == nil && sameConnection() {
		return "the path is sound, since the next call on that connection was answered; the server dropped this one: " + seeLog
	}
	cfg := p.ClientConfig()
	cfg.Reconnects = xprt.ReconnectNever
	fresh, _, freshErr := cli.Connect(ctx, p.info.Verbs.Provider, p.info.Verbs.RemoteAddr.String(), cfg)
	if freshErr == nil {
		defer fresh.Close()
		freshErr = p.null(ctx, cli.Meter(fresh), 0)
	}
	switch {
	case freshErr != nil:
		return "the server no longer answers small calls either, even on a new connection: " + seeLog
	case errors.Is(err, verbs.ErrDisconnected):
		return "the server hung up on this call, and answers others: " + seeLog
	case timedOut && canCompare, errors.Is(err, verbs.StatusRetryExceeded):
		return packetCure
	}
	return "nothing shows whether the server or the path lost it: " + seeLog + ", and try the path with ping -M do -s SIZE"
}

func (p *peer) checkPacketsIn(ctx context.Context) (err error) {
	before := p.client.Stats().BytesReceived
	switch {
	case p.testProgram:
		err = p.rpc(testprog.Program, testprog.Version).Call(ctx, testprog.Source, probeSize, new([]byte))
	case p.nfs40:
		err = p.rpc(cli.NFSProgram, 4).Do(ctx, compound(0, new(uint32), rootAttributes()...))
	}
	switch got := p.client.Stats().BytesReceived - before; {
	case !answered(err) && !errors.Is(err, xprt.ErrChunk):
		return p.fail(ctx, "packets in", err, p.whyLost(ctx, err))
	case got < uint64(max(p.info.Verbs.MTU, 2048)):
		p.add(finding{Check: "packets in", Verdict: neutral, Text: "not tested: it takes a file to get a large reply from this server; try 'rpcping nfs get'"})
	default:
		p.add(finding{Check: "packets in", Verdict: good, Text: fmt.Sprintf("full-size ones pass: it sent a reply of %d bytes", got)})
	}
	return nil
}

// From NFS version 4 (RFC 7530).
const (
	procCompound         = 1
	opGetAttr            = 9
	opPutRootFH          = 24
	minorVersionMismatch = 10021
)

type nfs4Op struct {
	Op   uint32   `xdr:"union"`
	Mask []uint32 `xdr:"unioncase=9"`
}

// compound is an NFSv4 call, of whose result only the status is decoded.
func compound(minor uint32, status *uint32, ops ...nfs4Op) *oncrpc.Call {
	args := struct {
		Tag   string
		Minor uint32
		Ops   []nfs4Op
	}{"", minor, ops}
	return &oncrpc.Call{Procedure: procCompound, Args: args, Result: status, MaxResult: 512 + 1024*len(ops)}
}

// rootAttributes asks for the root's attributes as often as fits the 16
// operations that any server allows, which makes a reply of over 4 KiB.
func rootAttributes() []nfs4Op {
	const (
		all = 1<<56 - 1
		// Not rdattr_error, acl, fs_locations, time_access_set and time_modify_set.
		mask = all &^ (1<<11 | 1<<12 | 1<<24 | 1<<48 | 1<<54)
	)
	ops := []nfs4Op{{Op: opPutRootFH}}
	for range 15 {
		ops = append(ops, nfs4Op{opGetAttr, []uint32{mask & (1<<32 - 1), mask >> 32}})
	}
	return ops
}
