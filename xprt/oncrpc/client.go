package oncrpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// A RoundTripper carries encoded calls. [xprt.Client] is one, and so is
// [xprt.ServerConn], for the backchannel. If it has a method NextXID() uint32,
// XIDs come from there.
type RoundTripper interface {
	RoundTrip(ctx context.Context, call *xprt.Call) (*xprt.Reply, error)
}

// Config holds a client's settings. A zero field means its default.
type Config struct {
	// Cred is sent with every call. The default is AUTH_NONE.
	Cred *AuthSys

	// MaxResult bounds an encoded result whose type sets no bound, since RDMA
	// needs the room for a reply beforehand. A longer one fails with
	// [xprt.ErrChunk]. The default is 64 KiB.
	MaxResult int

	// Timeout bounds each call, as its context does too. The default is none.
	Timeout time.Duration
}

const defaultMaxResult = 64 << 10

// A Client calls one version of one program. It is safe for concurrent use,
// and holds nothing that needs closing.
type Client struct {
	transport RoundTripper
	nextXID   func() uint32
	header    rpcmsg.Call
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
	// or if it has none, as with a string or a slice, [Config.MaxResult].
	MaxResult int

	// AtMostOnce is as in [xprt.Call].
	AtMostOnce bool
}

// lastXID serves the transports that have no XIDs of their own.
var lastXID = func() *atomic.Uint32 {
	var xid atomic.Uint32
	xid.Store(rand.Uint32())
	return &xid
}()

// NewClient returns a client that calls over t. cfg may be nil. A bad setting
// is reported by each call.
func NewClient(t RoundTripper, program, version uint32, cfg *Config) *Client {
	if cfg == nil {
		cfg = new(Config)
	}
	c := &Client{
		transport: t,
		nextXID:   func() uint32 { return lastXID.Add(1) },
		header:    rpcmsg.Call{Method: rpcmsg.Method{Program: program, Version: version}},
		maxResult: cmp.Or(cfg.MaxResult, defaultMaxResult),
		timeout:   cfg.Timeout,
	}
	if source, ok := t.(interface{ NextXID() uint32 }); ok {
		c.nextXID = source.NextXID
	}
	if c.header.Cred, c.err = cfg.Cred.auth(); cfg.MaxResult < 0 || cfg.Timeout < 0 {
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
	raw := rawCalls.Get().(*xprt.Call)
	defer recycle(raw)
	s, result, err := resultOf(call.Result)
	if err == nil {
		err = c.encode(raw, call, s)
		result.SetZero() // only now, since it may be the argument too
	}
	if err != nil {
		return invalidCall(err)
	}
	reply, err := c.transport.RoundTrip(ctx, raw)
	if errors.Is(err, xprt.ErrChunk) {
		return fmt.Errorf("%w; besides its Sinks, the result had room for %d bytes (MaxResult)", err, raw.MaxReply-rpcmsg.MaxReplyHeader)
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
	if err := refusalOf(&header); err != nil || call.Result == nil {
		return err
	}
	if err := decodeResult(reply, offset, s, result); err != nil {
		result.SetZero()
		return badReply(err)
	}
	return nil
}

// resultOf returns the shape and the value that p points to.
func resultOf(p any) (*shape, reflect.Value, error) {
	if p == nil {
		p = new(struct{})
	}
	v := reflect.ValueOf(p)
	if v.Kind() != reflect.Pointer || v.IsNil() {
		return nil, v, fmt.Errorf("the result must point to a value, and is a %T", p)
	}
	s, err := shapeOf(v.Type().Elem())
	return s, v.Elem(), err
}

func (c *Client) encode(raw *xprt.Call, call *Call, result *shape) (err error) {
	bound := int64(call.MaxResult)
	switch {
	case c.err != nil:
		return c.err
	case bound < 0:
		return fmt.Errorf("MaxResult is %d", bound)
	case bound > 0:
	case result.most < unbounded && result.payloads <= int64(len(call.Sinks)):
		bound = result.most
	default:
		bound = int64(c.maxResult)
	}
	raw.MaxReply = int(min(bound, unbounded-rpcmsg.MaxReplyHeader)) + rpcmsg.MaxReplyHeader
	raw.Sinks, raw.AtMostOnce = call.Sinks, call.AtMostOnce
	if c.timeout > 0 {
		raw.Deadline = time.Now().Add(c.timeout)
	}
	header := c.header
	header.XID, header.Procedure = c.nextXID(), call.Procedure
	raw.Msg, raw.Payloads, err = encode(header.Append(raw.Msg), raw.Payloads, call.Args)
	return err
}

var rawCalls = sync.Pool{New: func() any { return new(xprt.Call) }}

func recycle(raw *xprt.Call) {
	clear(raw.Payloads)
	*raw = xprt.Call{Msg: raw.Msg[:0], Payloads: raw.Payloads[:0]}
	if cap(raw.Msg) <= defaultMaxResult {
		rawCalls.Put(raw)
	}
}
