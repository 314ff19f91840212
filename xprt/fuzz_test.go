package xprt_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/faulty"
	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// A fuzzer's input is a list of moves: a kind, an operand, a 16-bit length and
// that many bytes. No fuzzer could guess a key, so in a message the handle
// alias+i stands for the ith real segment, and its offset counts from there.
const (
	alias    = 0xaaaaaa00
	maxMoves = 48
)

func move(kind, operand byte, b []byte) []byte {
	return append(binary.BigEndian.AppendUint16([]byte{kind, operand}, uint16(len(b))), b...)
}

func sendMove(h rpcrdma.Header, body []byte) []byte {
	h.Version, h.Credits = rpcrdma.Version, 8
	return move(0, 0, append(h.Append(nil), body...))
}

func aliased(i, length uint32) rpcrdma.Chunk {
	return rpcrdma.Chunk{{Handle: alias + i, Length: length}}
}

func playMoves(input []byte, segments []rpcrdma.Segment, play func(kind, operand int, b []byte)) {
	for moves := 0; len(input) >= 4 && moves < maxMoves; moves++ {
		end := min(4+int(binary.BigEndian.Uint16(input[2:])), len(input))
		b := bytes.Clone(input[4:end])
		for at := b; len(at) >= 16; at = at[4:] {
			if i := binary.BigEndian.Uint32(at) - alias; i < uint32(len(segments)) {
				binary.BigEndian.PutUint32(at, segments[i].Handle)
				binary.BigEndian.PutUint64(at[8:], binary.BigEndian.Uint64(at[8:])+segments[i].Offset)
			}
		}
		play(int(input[0]), int(input[1]), b)
		input = input[end:]
	}
}

// Whatever one client sends, the server answers in well-formed messages or hangs
// up, serves the next client, and gives everything back.
func FuzzServer(f *testing.F) {
	long := appendOpaque(callMsg(4, testprog.Long), testprog.Pattern(9000))
	reads := func(position, i, length uint32) []rpcrdma.ReadSegment {
		return []rpcrdma.ReadSegment{{Position: position, Segment: aliased(i, length)[0]}}
	}
	moves := [][]byte{
		sendMove(rpcrdma.Header{XID: 1}, callMsg(1, testprog.Null)),
		sendMove(rpcrdma.Header{XID: 2, Reads: append(reads(44, 0, 100), reads(44, 0, 201)...), Writes: []rpcrdma.Chunk{aliased(1, 400)}}, callMsg(2, testprog.Echo, 301)),
		sendMove(rpcrdma.Header{XID: 3, Writes: []rpcrdma.Chunk{append(aliased(1, 10), aliased(1, 6000)...)}}, callMsg(3, testprog.Source, 6001)),
		sendMove(rpcrdma.Header{XID: 4, Proc: rpcrdma.ProcNoMsg, Reads: reads(0, 0, uint32(len(long))), HasReply: true, Reply: aliased(1, 8000)}, nil),
		sendMove(rpcrdma.Header{XID: 5, HasReply: true, Reply: aliased(1, 1<<20)}, callMsg(5, testprog.Sleep, 1000)),
		sendMove(rpcrdma.Header{XID: 6}, replyMsg(6)),
		sendMove(rpcrdma.Header{XID: 7, Proc: rpcrdma.ProcError, Code: rpcrdma.CodeChunk}, nil),
	}
	for _, m := range moves {
		f.Add(m)
	}
	f.Add(slices.Concat(moves...))
	f.Add(bytes.Repeat(moves[4], 20))

	f.Fuzz(func(t *testing.T, input []byte) {
		inBubble(t, func(e *env) {
			wrapped, _ := e.faulty(faulty.Config{SendDepth: 8})
			server := &xprt.Server{Handler: &testprog.Handler{MaxSource: 20000}, Credits: 4, MaxMessage: 16 << 10, MemoryBudget: 64 << 10}
			addr := wrapped.serve(server)
			p := e.rawClient(addr, &rpcrdma.PrivateData{RemoteInvalidation: true, SendSize: 4096, RecvSize: 1024})
			segments := []rpcrdma.Segment{p.expose(long, verbs.RemoteRead), p.expose(make([]byte, 8000), verbs.RemoteWrite)}
			playMoves(input, segments, func(_, _ int, b []byte) { _ = p.post(sendOf(b)) })
			synctest.Wait()
			for len(p.inbox) > 0 {
				if m := <-p.inbox; m.Credits != 4 || len(m.Reads) != 0 {
					e.Errorf("the server sent %+v", m.Header)
				}
			}

			e.call(e.dial(addr, noReconnect), testprog.Echo, 9000)
			p.qp.Close()
			e.must(server.Shutdown(e.ctx))
			if s := server.Stats(); s.Memory != 0 || s.InFlight != 0 {
				e.Errorf("%+v", s)
			}
		})
	})
}

// Whatever a server sends, each call ends once, with its own reply or an error,
// and out of the server's reach.
func FuzzClient(f *testing.F) {
	const send, sendWithInv, write, cancel, kinds = 0, 1, 2, 3, 4
	invalidating := func(i byte, m []byte) []byte { return move(sendWithInv, i, m[4:]) }
	moves := [][]byte{
		sendMove(rpcrdma.Header{XID: 0}, replyMsg(0)),
		slices.Concat(move(write, 0, []byte("data")), invalidating(0, sendMove(rpcrdma.Header{XID: 1, Writes: []rpcrdma.Chunk{aliased(0, 4)}}, replyMsg(1, 4)))),
		slices.Concat(move(write, 1, replyMsg(2)), sendMove(rpcrdma.Header{XID: 2, Proc: rpcrdma.ProcNoMsg, HasReply: true, Reply: aliased(1, 24)}, nil)),
		slices.Concat(move(cancel, 3, nil), move(write, 3, []byte("late")), invalidating(2, sendMove(rpcrdma.Header{XID: 3}, replyMsg(3)))),
		sendMove(rpcrdma.Header{XID: 3, Proc: rpcrdma.ProcError, Code: rpcrdma.CodeChunk}, nil),
		sendMove(rpcrdma.Header{XID: 1}, callMsg(1, testprog.Source, 100)),
	}
	for _, m := range moves {
		f.Add(m)
	}
	f.Add(slices.Concat(moves...))

	f.Fuzz(func(t *testing.T, input []byte) {
		inBubble(t, func(e *env) {
			c, p, provider := e.faultyClient(faulty.Config{}, &xprt.Config{Reconnects: xprt.ReconnectNever, Backchannel: &testprog.Handler{MaxSource: 20000}})
			calls := []*xprt.Call{null(c), withSink(c), withReplyChunk(c), &testprog.NewCall(testprog.Echo, 9000).Call}
			var (
				segments []rpcrdma.Segment
				cancels  []context.CancelFunc
				ends     = make(chan struct{}, 2*len(calls))
			)
			for xid, call := range calls {
				binary.BigEndian.PutUint32(call.Msg, uint32(xid))
				ctx, stop := context.WithCancel(e.ctx)
				cancels = append(cancels, stop)
				e.must(c.Start(ctx, call, func(reply *xprt.Reply, err error) {
					if slices.ContainsFunc(call.Sinks, provider.Exposed) || err == nil && provider.Exposed(reply.Msg) {
						e.Errorf("call %d returned within the server's reach", xid)
					}
					if err == nil {
						if !rpcmsg.Is(reply.Msg, uint32(xid), rpcmsg.TypeReply) {
							e.Errorf("call %d got %x", xid, reply.Msg)
						}
						if data, _, err := reply.Payload(0, rpcmsg.MinReplyLen); err == nil && len(data) > 0 && &data[0] != &call.Sinks[0][0] {
							e.Errorf("the payload of call %d is not in its sink", xid)
						}
						reply.Release()
					}
					ends <- struct{}{}
				}))
				m := p.receive()
				for _, read := range m.Reads {
					segments = append(segments, read.Segment)
				}
				segments = append(append(segments, slices.Concat(m.Writes...)...), m.Reply...)
			}

			playMoves(input, segments, func(kind, operand int, b []byte) {
				wr, segment := sendOf(b), segments[operand%len(segments)]
				switch kind % kinds {
				case send:
				case sendWithInv:
					wr.Op, wr.InvalidateKey = verbs.OpSendWithInv, segment.Handle
				case write:
					wr = writeOf(segment, b)
				case cancel:
					cancels[operand%len(cancels)]()
					return
				}
				_ = p.post(wr)
			})
			p.qp.Close()
			synctest.Wait()
			if s := c.Stats(); len(ends) != len(calls) || s.Connections != 0 {
				e.Errorf("%d calls had %d ends: %+v", len(calls), len(ends), s)
			}
		})
	})
}
