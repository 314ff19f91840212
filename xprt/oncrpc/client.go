package oncrpc

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// RoundTripper is [xprt.RoundTripper].
type RoundTripper = xprt.RoundTripper

// Config holds a client's settings. A zero field means its default.
type Config struct {
	// Cred is sent with every call. The default is AUTH_NONE.
	Cred *AuthSys

	// MaxResult bounds an encoded result whose type sets no bound, or whose
	// declared bounds add up to more than 4 MiB, since RDMA needs the room for a
	// reply beforehand. A longer one fails with [xprt.ErrChunk]. The default is
	// 64 KiB.
	MaxResult int

	// Timeout bounds each call, as its context does too. The default is none.
	Timeout time.Duration
}

const (
	defaultMaxResult = 64 << 10

	// maxDeclaredRoom is the most room that declared bounds get for a result.
	// Bounds that multiply to more say little about its real size.
	maxDeclaredRoom = 4 << 20

	// procedureOffset is where a call has its procedure's number (RFC 5531, section 9).
	procedureOffset = 20
)

// A Client calls one version of one program. It is safe for concurrent use,
// and holds nothing that needs closing.
type Client struct {
	transport xprt.RoundTripper
	header    []byte // of a call, but for its XID and procedure
	maxResult int
	timeout   time.Duration
	err       error // of the Config
}

// A Call is a call with more to say than [Client.Call] takes.
type Call struct {
	Procedure uint32

	// Args is the argument, or nil for void.
	Args any

	// Result points to the result, or is nil for void. It is zero after an error.
	Result any

	// Sinks are the buffers in which the result's Payloads land, in order. They
	// are in use until the call returns.
	Sinks [][]byte

	// MaxResult bounds the encoded result, without what goes to Sinks. A bound
	// that fits inline saves a memory registration, and only with such a bound
	// are Sinks filled without a copy. The default is the bound of Result's type,
	// or if it has none, [Config.MaxResult]. A string or a slice with no declared
	// bound has none, and nor has a type that encodes itself.
	MaxResult int

	// AtMostOnce is as in [xprt.Call].
	AtMostOnce bool
}

// NewClient returns a client that calls over t. cfg may be nil. A bad setting
// is reported by each call.
func NewClient(t xprt.RoundTripper, program, version uint32, cfg *Config) *Client {
	if cfg == nil {
		cfg = new(Config)
	}
	c := &Client{
		transport: t,
		maxResult: cmp.Or(cfg.MaxResult, defaultMaxResult),
		timeout:   cfg.Timeout,
	}
	header := rpcmsg.Call{Method: rpcmsg.Method{Program: program, Version: version}}
	if cfg.Cred != nil {
		header.Cred.Flavor = rpcmsg.AuthSys
		header.Cred.Body, c.err = cfg.Cred.MarshalBinary()
	}
	c.header = header.Append(nil)
	if cfg.MaxResult < 0 || cfg.Timeout < 0 {
		c.err = errors.New("the Config's MaxResult or Timeout is negative")
	}
	return c
}

// Call is [Client.Do] for a call with no more than an argument and a result.
func (c *Client) Call(ctx context.Context, procedure uint32, args, result any) error {
	return c.Do(ctx, &Call{Procedure: procedure, Args: args, Result: result})
}

// Do makes a call and waits for its result. The error is the transport's, a
// refusal by the server, [xprt.ErrInvalidCall] for values that cannot be
// encoded, or [xprt.ErrBadReply] for a result that cannot be decoded.
func (c *Client) Do(ctx context.Context, call *Call) error {
	x := exchanges.Get().(*exchange)
	defer x.recycle()
	result, err := targetOf(call.Result)
	if err == nil {
		err = c.encode(x, call, result)
		result.zero() // only now, since it may be the argument too
	}
	if err != nil {
		return invalidCall(err)
	}
	reply, err := c.transport.RoundTrip(ctx, &x.call)
	if errors.Is(err, xprt.ErrChunk) {
		return fmt.Errorf("%w; besides its Sinks, the result had room for %d bytes (MaxResult)", err, c.room(call, result))
	}
	if err != nil {
		return err
	}
	defer reply.Release()

	var header rpcmsg.Reply
	offset, err := header.Parse(reply.Msg)
	if err != nil {
		return badReply(err)
	}
	if err := refusalOf(&header); err != nil {
		return err
	}
	x.decoder.msg, x.decoder.off, x.decoder.reply = reply.Msg, offset, reply
	if len(x.call.Sinks) < len(call.Sinks) {
		x.decoder.reply = withEmptySinks(reply.Msg, call.Sinks)
	}
	if err := x.decoder.whole(result); err != nil {
		return badReply(err)
	}
	return nil
}

func (c *Client) encode(x *exchange, call *Call, result target) error {
	switch {
	case c.err != nil:
		return c.err
	case call.MaxResult < 0:
		return fmt.Errorf("MaxResult is %d", call.MaxResult)
	}
	raw := &x.call
	room := c.room(call, result)
	if result.codec != nil && result.hasBuildbarn {
		// Its code cannot say where a Write chunk's bytes belong, so none is offered.
		for _, sink := range call.Sinks {
			room += padded(len(sink))
		}
	} else {
		raw.Sinks = call.Sinks
	}
	raw.MaxReply = int(min(room, unbounded-rpcmsg.MaxReplyHeader)) + rpcmsg.MaxReplyHeader
	raw.AtMostOnce = call.AtMostOnce
	if c.timeout > 0 {
		raw.Deadline = time.Now().Add(c.timeout)
	}
	x.encoder.msg, x.encoder.payloads = append(raw.Msg, c.header...), raw.Payloads
	binary.BigEndian.PutUint32(x.encoder.msg, c.transport.NextXID())
	binary.BigEndian.PutUint32(x.encoder.msg[procedureOffset:], call.Procedure)
	err := x.encoder.whole(call.Args)
	raw.Msg, raw.Payloads = x.encoder.msg, x.encoder.payloads
	return err
}

// withEmptySinks returns msg as the reply of a server that was offered the sinks
// and used none, so that the decoder copies the payloads there.
func withEmptySinks(msg []byte, sinks [][]byte) *xprt.Reply {
	reply := &xprt.Reply{Msg: msg}
	for _, sink := range sinks {
		reply.Placed = append(reply.Placed, sink[:0:len(sink)])
	}
	return reply
}

// room returns how long the result may be, without what goes to Sinks.
func (c *Client) room(call *Call, result target) int64 {
	if call.MaxResult > 0 || result.codec == nil {
		return int64(call.MaxResult)
	}
	most := result.whole
	if result.payloads <= int64(len(call.Sinks)) {
		most = result.most
	}
	if most == unbounded || result.hasBounds && most > maxDeclaredRoom {
		return int64(c.maxResult)
	}
	return most
}

// An exchange is the memory that one call needs. In the pool it is zero, but
// for the capacity of two slices.
type exchange struct {
	call    xprt.Call
	encoder Encoder
	decoder Decoder
}

var exchanges = sync.Pool{New: func() any { return new(exchange) }}

func (x *exchange) recycle() {
	clear(x.call.Payloads)
	*x = exchange{call: xprt.Call{Msg: x.call.Msg[:0], Payloads: x.call.Payloads[:0]}}
	if cap(x.call.Msg) <= defaultMaxResult {
		exchanges.Put(x)
	}
}
