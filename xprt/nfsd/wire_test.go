package nfsd_test

import (
	"context"
	"net/netip"
	"slices"
	"testing"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	proto "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

// raw is XDR that is already encoded.
type raw []byte

// xdr encodes each item by its type: an int is a word, and a string or a []byte an opaque.
func xdr(items ...any) raw {
	var e proto.Encoder
	for _, item := range items {
		switch v := item.(type) {
		case int:
			e.Word(uint32(v))
		case uint32:
			e.Word(v)
		case uint64:
			e.Uint64(v)
		case bool:
			e.Bool(v)
		case string:
			e.String(v)
		case []byte:
			e.Opaque(v)
		case raw:
			e.Fixed(v)
		case proto.StateID:
			e.StateID(v)
		case proto.Bitmap:
			e.Bitmap(v)
		case proto.Channel:
			e.Channel(v)
		default:
			panic(item)
		}
	}
	return e.Msg
}

// A peer makes calls that the client would not, straight to a server's handler.
type peer struct {
	t    testing.TB
	srv  *nfsd.Server
	cred oncrpc.AuthSys
	addr netip.AddrPort
	xid  uint32

	// These are for version 4.1.
	name    string
	boots   uint64 // how often its machine has restarted
	id      uint64
	session raw
	seq     uint32
}

func (p *peer) message(program, version, procedure uint32, args raw) []byte {
	body, err := p.cred.MarshalBinary()
	must(p.t, err)
	p.xid++
	header := rpcmsg.Call{
		XID:    p.xid,
		Method: rpcmsg.Method{Program: program, Version: version, Procedure: procedure},
		Cred:   rpcmsg.Auth{Flavor: rpcmsg.AuthSys, Body: body},
	}
	return append(header.Append(nil), args...)
}

func (p *peer) send(ctx context.Context, msg []byte, chunks ...xprt.Payload) (rpcmsg.Reply, *proto.Decoder) {
	var resp xprt.Response
	p.srv.ServeRPC(ctx, &xprt.Request{Msg: msg, Payloads: chunks, MaxReply: 2 << 20, RemoteAddr: p.addr}, &resp)
	d := &proto.Decoder{Msg: slices.Clone(rpcmsg.AppendWhole(nil, resp.Msg, resp.Payloads))}
	if resp.Done != nil {
		resp.Done()
	}
	var header rpcmsg.Reply
	d.Off, d.Err = header.Parse(d.Msg)
	return header, d
}

func (p *peer) expect(want uint32, d *proto.Decoder) *proto.Decoder {
	p.t.Helper()
	if got := d.Word(); got != want || d.Err != nil {
		p.t.Fatalf("got status %d %s, %v; want %d %s", got, proto.NFS4.StatusName(got), d.Err, want, proto.NFS4.StatusName(want))
	}
	return d
}

// call3 makes a call of version 3, and returns what follows the status.
func (p *peer) call3(want, procedure uint32, args ...any) *proto.Decoder {
	p.t.Helper()
	_, d := p.send(p.t.Context(), p.message(proto.ProgramNFS, 3, procedure, xdr(args...)))
	return p.expect(want, d)
}

func (p *peer) mnt(want uint32, path string) []byte {
	p.t.Helper()
	_, d := p.send(p.t.Context(), p.message(proto.ProgramMount, 3, proto.MountMnt, xdr(path)))
	return p.expect(want, d).Opaque(proto.MaxHandle3)
}

func (p *peer) lookup3(name string) []byte {
	p.t.Helper()
	return p.call3(proto.OK, proto.ProcLookup, p.mnt(proto.OK, "/"), name).Opaque(proto.MaxHandle3)
}

func (p *peer) compoundMessage(ops ...raw) []byte {
	return p.message(proto.ProgramNFS, 4, proto.ProcCompound, slices.Concat(xdr("", 1, len(ops)), slices.Concat(ops...)))
}

// results returns what follows the status of a COMPOUND's last result. Those before
// it must have no body, but for SEQUENCE's.
func (p *peer) results(want uint32, d *proto.Decoder) *proto.Decoder {
	p.t.Helper()
	p.expect(want, d).Opaque(0)
	for n := d.Word(); n > 0; n-- {
		if op, _ := d.Word(), d.Word(); op == proto.OpSequence && n > 1 {
			d.Take(36)
		}
	}
	return d
}

// alone sends operations with no SEQUENCE of its own.
func (p *peer) alone(want uint32, ops ...raw) *proto.Decoder {
	p.t.Helper()
	_, d := p.send(p.t.Context(), p.compoundMessage(ops...))
	return p.results(want, d)
}

func (p *peer) sequence(cacheThis bool) raw {
	p.seq++
	return xdr(proto.OpSequence, p.session, p.seq, 0, 0, cacheThis)
}

func (p *peer) do(want uint32, ops ...raw) *proto.Decoder {
	p.t.Helper()
	return p.alone(want, append([]raw{p.sequence(false)}, ops...)...)
}

var roomy = proto.Channel{MaxRequest: 2 << 20, MaxResponse: 2 << 20, MaxCached: 4096, MaxOps: 16, Slots: 4}

func (p *peer) exchangeID(want uint32) (createSeq uint32) {
	p.t.Helper()
	d := p.alone(want, xdr(proto.OpExchangeID, 1+p.boots, p.name, 0, proto.ProtectNone, 0))
	p.id = d.Uint64()
	return d.Word()
}

func (p *peer) createSession(want uint32, fore proto.Channel) {
	p.t.Helper()
	seq := p.exchangeID(proto.OK)
	d := p.alone(want, xdr(proto.OpCreateSession, p.id, seq, 0, fore, roomy, 0, 0))
	p.session, p.seq = d.Take(16), 0
}

// connect returns a client that has a session, and has not yet said that it has reclaimed.
func connect(t testing.TB, srv *nfsd.Server, name string) *peer {
	t.Helper()
	p := &peer{t: t, srv: srv, name: name}
	p.createSession(proto.OK, roomy)
	return p
}

func (p *peer) ready() *peer {
	p.t.Helper()
	p.do(proto.OK, xdr(proto.OpReclaimComplete, false))
	return p
}

var putRoot = xdr(proto.OpPutRootFH)

// at is PUTFH of a name in the root.
func (p *peer) at(name string) raw {
	p.t.Helper()
	return xdr(proto.OpPutFH, p.do(proto.OK, putRoot, xdr(proto.OpLookup, name), xdr(proto.OpGetFH)).Opaque(proto.MaxHandle4))
}

func (p *peer) open(want uint32, file raw, owner string, access, deny int) proto.StateID {
	p.t.Helper()
	return p.do(want, file, p.openOp(owner, access, deny)).StateID()
}

func (p *peer) openOp(owner string, access, deny int) raw {
	return xdr(proto.OpOpen, 0, access, deny, p.id, owner, proto.OpenNoCreate, proto.ClaimFH)
}

func (p *peer) reclaim(want uint32, file raw) proto.StateID {
	p.t.Helper()
	return p.do(want, file, xdr(proto.OpOpen, 0, proto.ShareBoth, 0, p.id, "o", proto.OpenNoCreate, proto.ClaimPrevious, 0)).StateID()
}

func lockOp(kind int, reclaim bool, offset, length uint64, open proto.StateID, owner string) raw {
	return xdr(proto.OpLock, kind, reclaim, offset, length, true, 0, open, 0, uint64(0), owner)
}

func writeOp(id proto.StateID, how int, data string) raw {
	return xdr(proto.OpWrite, id, uint64(0), how, data)
}

func readOp(id proto.StateID, count int) raw { return xdr(proto.OpRead, id, uint64(0), count) }
