package rping

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"
	"time"

	"github.com/xprtrdma/xprtrdma/frwr"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
)

const (
	messageSize = 16

	// spareSends is room in the send queue for the longest chain.
	spareSends = 8
)

// A session is one end of a connection. One goroutine runs it, and handlers
// only pass completions to that goroutine.
type session struct {
	Result
	ctx    context.Context
	cfg    Config
	server bool

	qp            verbs.QP
	pool          *frwr.Pool
	memory        []byte
	inbox, outbox []byte // one message each
	source, sink  buffer

	sends, recvs chan verbs.WC
	timer        *time.Timer
	inFlight     int
	lastCID      uint32
}

// A buffer is memory that can be offered to the peer.
type buffer struct {
	data   []byte
	access verbs.Access
	mrs    frwr.Set
	region verbs.Region
}

func (s *session) connect(ctx context.Context) error {
	if s.cfg.Trace != nil {
		s.qp = trace.Wrap(s.ctx, s.qp, *s.cfg.Trace)
	}
	s.Info = s.qp.Info()
	s.sends, s.recvs = make(chan verbs.WC, s.cfg.Depth+spareSends), make(chan verbs.WC, 1)
	s.cfg.Depth = max(min(s.cfg.Depth, s.Info.Caps.SendDepth-spareSends), 1)
	s.timer = time.NewTimer(s.timeout())
	if err := s.checkCaps(); err != nil {
		return err
	}
	if err := s.allocate(); err != nil {
		return err
	}
	if err := s.postRecv(); err != nil {
		return err
	}
	err := s.qp.Connect(ctx, verbs.ConnParam{ResponderResources: 1, InitiatorDepth: 1, RNRRetry: 7})
	s.Info = s.qp.Info()
	return err
}

func (s *session) timeout() time.Duration { return cmp.Or(s.cfg.Timeout, math.MaxInt64) }

func (s *session) checkCaps() error {
	caps, lacks := s.Info.Caps, ""
	switch {
	case s.server && s.cfg.ReadInvalidate && !caps.Ops.Has(verbs.OpReadWithInv):
		lacks = verbs.OpReadWithInv.String()
	case s.server && s.cfg.ServerInvalidate && !caps.Ops.Has(verbs.OpSendWithInv):
		lacks = verbs.OpSendWithInv.String()
	case !s.server && s.cfg.ServerInvalidate && !caps.RemoteInvalidation:
		lacks = "keys that the server can invalidate"
	default:
		return nil
	}
	return fmt.Errorf("%w: this %s queue pair has no %s", errors.ErrUnsupported, s.Info.Provider.Name(), lacks)
}

func (s *session) allocate() (err error) {
	size := s.cfg.Size
	if s.memory, err = s.Info.Provider.Alloc(2*messageSize + 2*size); err != nil {
		return err
	}
	s.inbox, s.outbox = s.memory[:messageSize], s.memory[messageSize:2*messageSize]
	s.source = buffer{data: s.memory[2*messageSize:][:size], access: verbs.RemoteRead}
	s.sink = buffer{data: s.memory[2*messageSize+size:], access: verbs.RemoteWrite}
	if s.cfg.Mode != Ping {
		s.sink.access |= verbs.RemoteRead
	}
	s.pool = frwr.NewPool(s.qp)
	if s.cfg.Fixed {
		return errors.Join(s.mapWhole(&s.source), s.mapWhole(&s.sink))
	}
	return nil
}

// mapWhole gives b a new key. Its previous key, if any, must be invalid.
func (s *session) mapWhole(b *buffer) (err error) {
	s.pool.Release(&b.mrs)
	b.region, err = s.pool.Map(&b.mrs, b.data, b.access)
	if err == nil && b.region.Len < len(b.data) {
		err = fmt.Errorf("a memory region holds only %d of %d bytes", b.region.Len, len(b.data))
	}
	return err
}

// close drains the queue pair, and counts the completions that nobody waited for.
func (s *session) close() {
	s.timer.Stop()
	_ = s.qp.Close() // the run's outcome is settled
	for _, queue := range []chan verbs.WC{s.sends, s.recvs} {
		for len(queue) > 0 {
			<-queue
			s.Completions++
		}
	}
	if s.memory != nil {
		s.Info.Provider.Free(s.memory)
	}
}

// handler returns a completion handler. The queue has room for every request.
func (s *session) handler(op verbs.Opcode, queue chan<- verbs.WC) func(*verbs.WC) {
	return func(wc *verbs.WC) {
		c := *wc
		c.Op = op // which a provider need not set after an error
		queue <- c
	}
}

func (s *session) postRecv() error {
	_, err := s.qp.PostRecv(&verbs.RecvWR{CID: verbs.CID{Queue: s.Info.RecvCQ}, Done: s.handler(verbs.OpRecv, s.recvs), Buf: s.inbox})
	return err
}

// post posts a chain, and signals its last request.
func (s *session) post(chain ...*verbs.SendWR) error {
	for i, wr := range chain {
		s.lastCID++
		wr.Done = s.handler(wr.Op, s.sends)
		if wr.Op != verbs.OpRegMR && wr.Op != verbs.OpLocalInv { // frwr has given those the MR's ID
			wr.CID = verbs.CID{Queue: s.Info.SendCQ, Completion: s.lastCID}
		}
		if i > 0 {
			chain[i-1].Next = wr
		}
	}
	chain[len(chain)-1].Flags |= verbs.Signaled
	bad, err := s.qp.PostSend(chain[0])
	for wr := chain[0]; wr != bad; wr = wr.Next {
		s.Posted[wr.Op]++
	}
	if err == nil {
		s.inFlight++
		s.MaxInFlight = max(s.MaxInFlight, s.inFlight)
	}
	return err
}

// await takes the next completion of a queue, which must be a success.
func (s *session) await(queue <-chan verbs.WC) (c verbs.WC, err error) {
	if err := s.ctx.Err(); err != nil {
		return c, err
	}
	select {
	case c = <-queue:
	default:
		s.timer.Reset(s.timeout())
		select {
		case c = <-queue:
		case <-s.ctx.Done():
			return c, s.ctx.Err()
		case <-s.timer.C:
			return c, s.silence()
		}
	}
	s.Completions++
	if c.Status != verbs.StatusSuccess {
		err = fmt.Errorf("%v ended with %v: %w", c.Op, c.Status, s.qp.Err())
	}
	return c, err
}

func (s *session) silence() error {
	return fmt.Errorf("the peer did nothing for %v; is it in mode %s too? (%w)", s.timeout(), s.cfg.Mode, os.ErrDeadlineExceeded)
}

// reap waits for the oldest chain.
func (s *session) reap() error {
	s.inFlight--
	_, err := s.await(s.sends)
	return err
}

func (s *session) do(chain ...*verbs.SendWR) error {
	if err := s.post(chain...); err != nil {
		return err
	}
	return s.reap()
}

// register returns the requests that make b's key valid: none if it is fixed.
func (s *session) register(b *buffer) ([]*verbs.SendWR, error) {
	if s.cfg.Fixed {
		return nil, nil
	}
	if err := s.mapWhole(b); err != nil {
		return nil, err
	}
	return []*verbs.SendWR{b.mrs.Register(nil)}, nil
}

// offer registers b and describes it to the peer.
func (s *session) offer(b *buffer) error {
	chain, err := s.register(b)
	if err != nil {
		return err
	}
	binary.BigEndian.PutUint64(s.outbox, b.region.Addr)
	binary.BigEndian.PutUint32(s.outbox[8:], b.region.Key)
	binary.BigEndian.PutUint32(s.outbox[12:], uint32(b.region.Len))
	return s.do(append(chain, &verbs.SendWR{Op: verbs.OpSend, SGL: [][]byte{s.outbox}})...)
}

// receive waits for a message, and posts the Receive for the next before
// anything can prompt it. A go-ahead's region means nothing.
func (s *session) receive() (verbs.Region, verbs.WC, error) {
	c, err := s.await(s.recvs)
	if err != nil {
		return verbs.Region{}, c, err
	}
	if c.Len != messageSize {
		return verbs.Region{}, c, fmt.Errorf("the peer sent %d bytes, so it is not rping, whose messages have %d", c.Len, messageSize)
	}
	r := verbs.Region{
		Addr: binary.BigEndian.Uint64(s.inbox),
		Key:  binary.BigEndian.Uint32(s.inbox[8:]),
		Len:  int(min(binary.BigEndian.Uint32(s.inbox[12:]), math.MaxInt32)),
	}
	return r, c, s.postRecv()
}

// more reports whether the client has rounds left, once started have begun.
func (s *session) more(started uint64) bool {
	return s.server || s.cfg.Count == 0 || started < uint64(s.cfg.Count)
}

// finishRound counts a round that overlapped no other.
func (s *session) finishRound(start time.Time, bytes int) time.Duration {
	took := time.Since(start)
	s.Rounds++
	s.Bytes += uint64(bytes)
	s.Latency.Add(took)
	return took
}

func rdma(op verbs.Opcode, r verbs.Region, local []byte) *verbs.SendWR {
	return &verbs.SendWR{Op: op, RemoteKey: r.Key, RemoteAddr: r.Addr, SGL: [][]byte{local}}
}
