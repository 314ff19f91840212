package xprt_test

import (
	"bytes"

	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// A peer is a client or a server driven by hand, on the verbs alone.
type peer struct {
	*env
	qp    verbs.QP
	inbox chan message
	mrs   map[uint32]verbs.MR
}

type message struct {
	rpcrdma.Header
	body        []byte
	size        int
	invalidated uint32
}

// usualPrivate is what Linux states, without remote invalidation.
var usualPrivate = &rpcrdma.PrivateData{SendSize: 4096, RecvSize: 4096}

// newPeer connects qp. With no private data, it posts Receives of 1 KiB.
func (e *env) newPeer(qp verbs.QP, private *rpcrdma.PrivateData) (*peer, error) {
	e.Cleanup(func() { qp.Close() })
	p := &peer{env: e, qp: qp, inbox: make(chan message, 4096), mrs: map[uint32]verbs.MR{}}
	param, size := verbs.ConnParam{ResponderResources: 16, InitiatorDepth: 16}, rpcrdma.MinInline
	if private != nil {
		param.PrivateData, size = private.Append(nil), private.RecvSize
	}
	for range 40 {
		wr := &verbs.RecvWR{Buf: make([]byte, size)}
		wr.Done = func(wc *verbs.WC) {
			if wc.Status != verbs.StatusSuccess {
				return
			}
			m := message{size: wc.Len}
			if wc.Flags&verbs.WithInv != 0 {
				m.invalidated = wc.InvalidatedKey
			}
			n, err := m.Parse(wr.Buf[:wc.Len], 1024)
			if err != nil {
				e.Errorf("the peer received a bad header: %v", err)
			}
			m.body = bytes.Clone(wr.Buf[n:wc.Len])
			_, _ = qp.PostRecv(wr) // fails only once the connection has ended
			p.inbox <- m
		}
		if _, err := qp.PostRecv(wr); err != nil {
			return nil, err
		}
	}
	return p, qp.Connect(e.ctx, param)
}

func (e *env) rawClient(addr string, private *rpcrdma.PrivateData) *peer {
	e.Helper()
	qp, err := e.provider.Resolve(e.ctx, addr, verbs.QPConfig{})
	e.must(err)
	p, err := e.newPeer(qp, private)
	e.must(err)
	return p
}

// accept takes one connection in the background.
func (e *env) accept(l verbs.Listener, private *rpcrdma.PrivateData) <-chan *peer {
	accepted := make(chan *peer, 1)
	go func() {
		var p *peer
		req, err := l.Accept(e.ctx)
		if err == nil {
			var qp verbs.QP
			if qp, err = req.Open(verbs.QPConfig{}); err == nil {
				p, err = e.newPeer(qp, private)
			}
		}
		if err != nil {
			e.Errorf("accepting: %v", err)
		}
		accepted <- p
	}()
	return accepted
}

// rawServer returns a client whose server is driven by hand, and has granted it 32 credits.
func (e *env) rawServer(cfg *xprt.Config) (*xprt.Client, *peer, verbs.Listener) {
	e.Helper()
	l, addr := e.listen()
	accepted := e.accept(l, usualPrivate)
	c := e.dial(addr, cfg)
	p := await(e, accepted)
	p.exchange(c, 32)
	return c, p, l
}

// exchange has c make a call, and answers it with a grant.
func (p *peer) exchange(c *xprt.Client, grant uint32) {
	p.Helper()
	ended := p.start(p.ctx, c, &xprt.Call{Msg: callMsg(c.NextXID(), 0)})
	h := header(p.receive().XID)
	h.Credits = grant
	p.send(h, replyMsg(h.XID))
	p.must(await(p.env, ended).err)
}

func header(xid uint32) *rpcrdma.Header {
	return &rpcrdma.Header{XID: xid, Version: rpcrdma.Version, Credits: 32}
}

func (p *peer) receive() message {
	p.Helper()
	return await(p.env, p.inbox)
}

func (p *peer) post(wr verbs.SendWR) verbs.Status {
	p.Helper()
	status := make(chan verbs.Status, 1)
	wr.Flags, wr.Done = verbs.Signaled, func(wc *verbs.WC) { status <- wc.Status }
	_, err := p.qp.PostSend(&wr)
	p.must(err)
	return await(p.env, status)
}

func (p *peer) run(wr verbs.SendWR) {
	p.Helper()
	if status := p.post(wr); status != verbs.StatusSuccess {
		p.Fatalf("%v ended with %v: %v", wr.Op, status, p.qp.Err())
	}
}

func sendOf(b []byte) verbs.SendWR { return verbs.SendWR{Op: verbs.OpSend, SGL: [][]byte{b}} }

func writeOf(s rpcrdma.Segment, b []byte) verbs.SendWR {
	return verbs.SendWR{Op: verbs.OpWrite, SGL: [][]byte{b}, RemoteKey: s.Handle, RemoteAddr: s.Offset}
}

func (p *peer) send(h *rpcrdma.Header, body []byte) {
	p.Helper()
	p.run(sendOf(append(h.Append(nil), body...)))
}

func (p *peer) read(s rpcrdma.Segment) []byte {
	p.Helper()
	b := make([]byte, s.Length)
	p.run(verbs.SendWR{Op: verbs.OpRead, SGL: [][]byte{b}, RemoteKey: s.Handle, RemoteAddr: s.Offset})
	return b
}

// expose registers b until retract.
func (p *peer) expose(b []byte, access verbs.Access) rpcrdma.Segment {
	p.Helper()
	if len(b) == 0 {
		return rpcrdma.Segment{}
	}
	mr, err := p.qp.AllocMR()
	p.must(err)
	region, err := mr.Map(b, access)
	p.must(err)
	p.run(verbs.SendWR{Op: verbs.OpRegMR, MR: mr})
	p.mrs[region.Key] = mr
	return rpcrdma.Segment{Handle: region.Key, Length: uint32(region.Len), Offset: region.Addr}
}

// retract closes every MR, after which the buffers can be read.
func (p *peer) retract() {
	for _, mr := range p.mrs {
		p.must(mr.Close())
	}
	clear(p.mrs)
}

// null checks that the connection still answers.
func (p *peer) null() {
	p.Helper()
	p.send(header(0xfeed), callMsg(0xfeed, 0))
	if m := p.receive(); m.XID != 0xfeed || !bytes.Equal(m.body, replyMsg(0xfeed)) {
		p.Fatalf("NULL got %+v", m)
	}
}
