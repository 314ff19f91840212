package testprog

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

// Errors of [Call.Check].
var (
	ErrRefused = errors.New("the server refused the call")
	ErrWrong   = errors.New("wrong result")
)

// poison is in no Pattern.
const poison = 0xff

// A Call is a call of the test program that can be made again and again
// without allocating.
type Call struct {
	xprt.Call

	// Verify makes Check compare every byte of the result, not only its length.
	// Prepare then spoils the sink and shifts the argument's pattern by the XID,
	// so that neither a stale result nor another call's passes. SINK returns no
	// bytes to compare.
	Verify bool

	procedure uint32
	size      int
	shift     int // of the argument's Pattern
}

// NewCall returns a call whose payload has size bytes; for SLEEP, size is the
// milliseconds. An argument in Payloads is the shared [Pattern].
func NewCall(procedure uint32, size int) *Call {
	c := &Call{procedure: procedure, size: size}
	header := rpcmsg.Call{Method: rpcmsg.Method{Program: Program, Version: Version, Procedure: procedure}}
	c.Msg = header.Append(make([]byte, 0, rpcmsg.MinCallLen+4))
	if procedure != Null {
		c.Msg = binary.BigEndian.AppendUint32(c.Msg, uint32(size))
	}
	// Under AUTH_NONE the reply's verifier is empty.
	c.MaxReply = rpcmsg.MinReplyLen + 8
	if procedure == Echo || procedure == Sink {
		c.Payloads = []xprt.Payload{{Position: len(c.Msg), Data: Pattern(size)}}
	}
	if procedure == Echo || procedure == Source {
		c.Sinks = [][]byte{make([]byte, size)}
	}
	if procedure == Long {
		msg := make([]byte, len(c.Msg)+rpcmsg.Padded(size))
		copy(msg[copy(msg, c.Msg):], Pattern(size))
		c.Msg = msg
		c.MaxReply += rpcmsg.Padded(size)
	}
	return c
}

// Make makes the call on t, and checks every byte of its result.
func (c *Call) Make(ctx context.Context, t xprt.RoundTripper) error {
	c.Verify = true
	reply, err := t.RoundTrip(ctx, c.Prepare(t.NextXID()))
	if err != nil {
		return err
	}
	defer reply.Release()
	return c.Check(reply)
}

// Prepare gives the call its XID, and returns it ready for RoundTrip or Start.
func (c *Call) Prepare(xid uint32) *xprt.Call {
	binary.BigEndian.PutUint32(c.Msg, xid)
	if c.Verify {
		c.vary(int(xid % period))
	}
	return &c.Call
}

func (c *Call) vary(shift int) {
	switch c.procedure {
	case Echo:
		c.shift = shift
		c.Payloads[0].Data = c.want()
	case Long:
		c.shift = shift
		copy(c.Msg[rpcmsg.MinCallLen+4:], c.want())
	}
	for _, sink := range c.Sinks {
		if len(sink) > 0 {
			sink[0] = poison
		}
		for filled := 1; filled < len(sink); {
			filled += copy(sink[filled:], sink[:filled])
		}
	}
}

// want is the bytes of the right result.
func (c *Call) want() []byte { return Pattern(c.shift + c.size)[c.shift:] }

// Check says whether reply is the right answer. It does not release it.
func (c *Call) Check(reply *xprt.Reply) error {
	var header rpcmsg.Reply
	at, err := header.Parse(reply.Msg)
	switch {
	case err != nil:
		return fmt.Errorf("%w: %w", ErrWrong, err)
	case !header.Denied && header.Stat == rpcmsg.ProgUnavail:
		return fmt.Errorf(`%w: PROG_UNAVAIL: it does not have the test program, %#x, which "rpcping serve" provides`, ErrRefused, Program)
	case header.Denied || header.Stat != rpcmsg.Success:
		return fmt.Errorf("%w: %w", ErrRefused, oncrpc.ReplyError(reply.Msg))
	case header.XID != binary.BigEndian.Uint32(c.Msg):
		return fmt.Errorf("%w: it has the XID %#x of another call", ErrWrong, header.XID)
	case c.procedure == Null || c.procedure == Sleep:
		return nil
	case len(reply.Msg)-at < 4:
		return fmt.Errorf("%w: the reply has none", ErrWrong)
	}
	if n := binary.BigEndian.Uint32(reply.Msg[at:]); n != uint32(c.size) {
		return fmt.Errorf("%w: a length of %d, not %d", ErrWrong, n, c.size)
	}

	var data []byte
	switch c.procedure {
	case Sink:
		return nil
	case Long:
		if data = reply.Msg[at+4:]; len(data) != rpcmsg.Padded(c.size) {
			return fmt.Errorf("%w: %d bytes follow a length of %d", ErrWrong, len(data), c.size)
		}
	default:
		if data, _, err = reply.Payload(0, at); err != nil {
			return fmt.Errorf("%w: %w", ErrWrong, err)
		}
	}
	if !c.Verify {
		return nil
	}
	return compare(data[:c.size], c.want())
}

func compare(got, want []byte) error {
	if bytes.Equal(got, want) {
		return nil
	}
	i := 0
	for got[i] == want[i] {
		i++
	}
	return fmt.Errorf("%w: byte %d of %d is %#02x, not %#02x", ErrWrong, i, len(want), got[i], want[i])
}
