package gss

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// Config holds a client's settings. All of them are needed.
type Config struct {
	// Initiator has the client's credentials, as a krb5.Initiator does.
	Initiator Initiator

	// Target names the server, as in nfs@filer.example.com.
	Target string

	// Service protects every call. The client never uses a weaker one.
	Service Service
}

// A Client makes authenticated calls through another RoundTripper. It is safe for
// concurrent use.
//
// It makes a context when the first call needs one, by procedure 0 of that call's
// program. It makes the next in the background before that one ends, and at once if
// the server has lost it, as after a restart. Calls wait meanwhile.
//
// A server drops a call whose sequence number has fallen out of its window, so calls
// also wait while they would run too far ahead of one that is unanswered. Linux's
// window allows 64 calls in flight.
type Client struct {
	transport xprt.RoundTripper
	service   Service
	invalid   error // what is wrong with the Config
	sessions  *sessions
}

// NewClient returns a client that calls through t. A bad setting is reported by
// each call.
func NewClient(t xprt.RoundTripper, cfg Config) *Client {
	c := &Client{transport: t, service: cfg.Service, sessions: newSessions(t, cfg)}
	if cfg.Initiator == nil || cfg.Target == "" || !cfg.Service.valid() {
		c.invalid = errors.New("gss: the Config needs an Initiator, a Target and a Service")
	}
	return c
}

// NextXID returns the transport's next XID.
func (c *Client) NextXID() uint32 { return c.transport.NextXID() }

// Close ends the calls that wait for a context, and asks the server to forget the
// context, for which it waits at most a second. It leaves the transport open, so
// close that afterwards.
func (c *Client) Close() error {
	c.sessions.close()
	return nil
}

// maxContexts is how many contexts one call tries before it gives up on a server
// that keeps asking for another.
const maxContexts = 3

// RoundTrip makes a call as the transport does, with RPCSEC_GSS in place of whatever
// credential it has. The reply has been checked and decrypted, and has no verifier.
// One that fails its check is an error that matches [xprt.ErrBadReply]. A denial is
// returned as it came, since the protocol signs none.
//
// The call's own BeforeSend runs before each sending is signed. For the first, that
// is before the call waits its turn in the transport.
func (c *Client) RoundTrip(ctx context.Context, call *xprt.Call) (*xprt.Reply, error) {
	if c.invalid != nil {
		return nil, c.invalid
	}
	body, err := bodyOf(call)
	if err != nil {
		return nil, fmt.Errorf("gss: %w: %w", xprt.ErrInvalidCall, err)
	}
	x := exchanges.Get().(*exchange)
	defer x.recycle()
	x.client, x.plain, x.body = c, call, body

	for tries := 1; ; tries++ {
		if err := c.sessions.admit(ctx, call, &x.place); err != nil {
			return x.unsent(err)
		}
		reply, err := x.send(ctx, tries == 1)
		refused := errors.Is(err, errContextLost)
		c.sessions.leave(&x.place, refused)
		switch {
		case errors.Is(err, xprt.ErrMayHaveRun), err == nil:
			return reply, err
		case !refused:
			return nil, x.failed(err)
		case tries == maxContexts:
			return nil, x.failed(fmt.Errorf("gss: %w: the server has disowned %d contexts in a row; several servers may share its address, or its clock may be ahead", ErrAuth, tries))
		}
	}
}

// bodyOf checks a call, and returns where its arguments start.
func bodyOf(call *xprt.Call) (int, error) {
	if call == nil || len(call.Msg)%4 != 0 || call.MaxReply < 0 {
		return 0, errors.New("its Msg must be whole XDR words, and its MaxReply not negative")
	}
	var header rpcmsg.Call
	body, err := header.Parse(call.Msg)
	if err != nil {
		return 0, err
	}
	return body, checkPayloads(plain{call.Msg, call.Payloads, body})
}

func checkPayloads(m plain) error {
	if len(m.payloads) > 0 && m.payloads[0].Position < m.body {
		return errors.New("a payload lies inside the RPC header")
	}
	_, err := rpcmsg.CheckPayloads(m.msg, m.payloads)
	return err
}

// An exchange is one call on its way through the client.
type exchange struct {
	client *Client
	plain  *xprt.Call // the caller's
	body   int        // where plain has its arguments
	place  place      // in a context's window

	call   xprt.Call // the transport's
	sealed sealed
	hook   func(*xprt.Call) error // beforeSend, bound once

	seqs       []uint32 // of the latest sendings in this context; a reply may be to any
	sendings   int      // in this context
	mayHaveRun bool     // a sending has got no reply, or one that could not be trusted
	number     [4]byte  // what a reply's verifier signs
}

var exchanges = sync.Pool{New: func() any {
	x := new(exchange)
	x.hook = x.beforeSend
	return x
}}

func (x *exchange) recycle() {
	*x = exchange{sealed: x.sealed, hook: x.hook, seqs: x.seqs[:0]}
	exchanges.Put(x)
}

func (x *exchange) protection() protection {
	return protection{x.place.session.context, x.client.service}
}

// errContextLost says that the server has refused the latest sending, and wants a
// new context.
var errContextLost = errors.New("the server has lost the context")

// send makes the call in the context to which it has been admitted.
func (x *exchange) send(ctx context.Context, first bool) (*xprt.Reply, error) {
	// After a refusal the caller's hook is not run again: it would take that to mean
	// that a sending was lost.
	if first {
		if err := x.callersHook(); err != nil {
			return nil, err
		}
	}
	defer x.sealed.release()
	x.call, x.seqs, x.sendings = *x.plain, x.seqs[:0], 0
	x.call.BeforeSend = x.hook
	x.makeRoom()
	x.sign() // here, so that callers sign in parallel and not on the transport's goroutine

	reply, err := x.client.transport.RoundTrip(ctx, &x.call)
	if err != nil {
		return nil, err
	}
	if err := x.open(reply); err != nil {
		reply.Release()
		return nil, err
	}
	return reply, nil
}

func (x *exchange) callersHook() error {
	if x.plain.BeforeSend == nil {
		return nil
	}
	return x.plain.BeforeSend(x.plain)
}

// makeRoom enlarges the room for the reply by what protecting it adds. A protected
// body cannot be placed, so it then needs the room of the sinks too.
func (x *exchange) makeRoom() {
	const unstated, tooLarge = 512, 1<<31 - 1 // see xprt.Call.MaxReply
	room := int64(min(x.plain.MaxReply, tooLarge))
	if room == 0 {
		room = unstated
	}
	if x.client.service != None {
		for _, sink := range x.plain.Sinks {
			room += int64(len(sink)) + int64(rpcmsg.Pad(len(sink)))
		}
		x.call.Sinks = nil
	}
	x.call.MaxReply = int(min(room+int64(x.protection().overhead()), tooLarge))
}

// sign makes the message for the sequence number that the call now holds.
func (x *exchange) sign() {
	const remembered = 8
	if len(x.seqs) == remembered {
		x.seqs = slices.Delete(x.seqs, 0, 1)
	}
	p, seq := x.protection(), x.place.seq
	x.seqs = append(x.seqs, seq)

	cred := credential{procData, seq, p.service, x.place.session.handle}
	m := plain{x.plain.Msg, x.plain.Payloads, x.body}
	x.sealed.seal(p, seq, m, p.service == None, rpcmsg.MaxAuth, func(b []byte) []byte {
		return p.appendSigned(append(b, m.msg[:credAt]...), cred)
	})
	x.call.Msg, x.call.Payloads = x.sealed.msg, x.sealed.payloads
}

// appendSigned finishes the call header that b starts: it appends the credential,
// and a verifier that signs all before it.
func (p protection) appendSigned(b []byte, cred credential) []byte {
	b = cred.append(b)
	return p.appendMIC(rpcmsg.AppendWords(b, rpcmsg.AuthGSS), b)
}

// beforeSend signs a call anew when it is sent again, since the server would take
// the same bytes for a replay (RFC 2203, section 5.3.3.1).
func (x *exchange) beforeSend(*xprt.Call) error {
	x.sendings++
	if x.sendings > 1 {
		x.mayHaveRun = true
		if err := x.callersHook(); err != nil {
			return err
		}
	} else if !x.place.overtaken() {
		return nil
	}
	x.client.sessions.renumber(&x.place)
	x.sign()
	return nil
}

// open checks a reply, and makes it look as it would without RPCSEC_GSS.
func (x *exchange) open(reply *xprt.Reply) error {
	var header rpcmsg.Reply
	start, err := header.Parse(reply.Msg)
	switch {
	case err != nil:
		return x.badReply(err)
	case header.Denied && (header.AuthStat == authCredProblem || header.AuthStat == authCtxProblem):
		return errContextLost
	case header.Denied:
		return nil
	case header.Verf.Flavor != rpcmsg.AuthGSS:
		return x.badReply(fmt.Errorf("it is not signed, and has the status %d", header.Stat))
	}
	seq, err := x.answered(header.Verf.Body)
	end := len(reply.Msg)
	if err == nil && header.Stat == rpcmsg.Success {
		start, end, err = x.protection().open(seq, reply.Msg, start)
	}
	if err != nil {
		return x.badReply(err)
	}
	header.Verf = rpcmsg.Auth{}
	var room [rpcmsg.MinReplyLen + 8]byte // PROG_MISMATCH has two more words
	reply.Msg = withHeader(header.Append(room[:0]), reply.Msg, start, end)
	if x.client.service != None {
		reply.Placed = reply.Placed[:0]
		for _, sink := range x.plain.Sinks {
			reply.Placed = append(reply.Placed, sink[:0:len(sink)])
		}
	}
	return nil
}

// answered returns the number of the sending that a reply's verifier signs.
func (x *exchange) answered(verifier []byte) (seq uint32, err error) {
	for _, seq = range slices.Backward(x.seqs) {
		be.PutUint32(x.number[:], seq)
		if err = x.place.session.context.VerifyMIC(verifier, x.number[:]); err == nil {
			break
		}
	}
	return seq, err
}

func (x *exchange) badReply(cause error) error {
	x.mayHaveRun = true
	return fmt.Errorf("gss: %w: %w", xprt.ErrBadReply, cause)
}

// unsent is the outcome of a call that got no context. If the server lacks the
// call's program or version, that is a reply, as it is without RPCSEC_GSS.
func (x *exchange) unsent(err error) (*xprt.Reply, error) {
	if absent, ok := errors.AsType[*absentError](err); ok && !x.mayHaveRun {
		header := absent.reply
		header.XID = be.Uint32(x.plain.Msg)
		return &xprt.Reply{Msg: header.Append(nil)}, nil
	}
	return nil, x.failed(err)
}

// failed keeps the contract of [xprt.ErrMayHaveRun] for a failure of which the
// transport does not know that the call was sent.
func (x *exchange) failed(err error) error {
	if !x.mayHaveRun {
		return err
	}
	if x.plain.Settled != nil {
		x.plain.Settled(err)
	}
	return fmt.Errorf("%w (%w)", err, xprt.ErrMayHaveRun)
}
