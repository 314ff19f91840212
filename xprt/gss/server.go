package gss

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/logqueue"
	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// A Server is a handler that authenticates calls for another. A context belongs to
// the Server and not to a connection, so give the same one to the RDMA and the TCP
// server: Linux makes its contexts over TCP even for a mount over RDMA.
//
// Acceptor and Handler must be set; any other zero field means its default. The
// fields must not change once a method has been called.
type Server struct {
	// Acceptor has the server's keys, as a krb5.Acceptor does.
	Acceptor Acceptor

	// Handler gets each call once it has been checked and decrypted, and learns
	// its sender from [CallerOf]. It needs to know nothing else of RPCSEC_GSS.
	//
	// The credential that it sees is AUTH_NONE, with a body that stands for the
	// principal and the service and that nobody can guess. So a reply cache belongs
	// here, inside the Server, where it never gives one caller another's reply.
	Handler xprt.Handler

	// Plain gets the calls that come without RPCSEC_GSS. By default they are denied
	// with AUTH_TOOWEAK, except that Handler gets procedure 0, by which clients ping.
	Plain xprt.Handler

	// Least is the weakest service that is allowed. The default is [None].
	Least Service

	// MaxContexts bounds the contexts that are kept, at a few KiB each. Beyond it a
	// new one replaces an idle one of the principal that has the most, whose client
	// then makes another. The default is 16384.
	MaxContexts int

	// Logger gets the reasons for refusals, at a limited rate, and never a key, a
	// ticket or a token. The default is to log nothing.
	Logger *slog.Logger

	once     sync.Once
	log      *logqueue.Queue
	secret   [32]byte // makes the entries' tags
	contexts table
}

const (
	defaultMaxContexts = 16384

	// tagLen is the length of the body of the credential that Handler sees.
	tagLen = 16
)

func (s *Server) init() {
	s.log = logqueue.New(s.Logger)
	rand.Read(s.secret[:])
}

// Close gives the Logger a second to take its last records. Call it after the
// servers that use s have stopped. It is not needed without a Logger.
func (s *Server) Close() error {
	s.once.Do(s.init)
	s.log.Flush()
	return nil
}

// Inline makes the Server an [xprt.InlineHandler] for whatever its handlers run inline.
func (s *Server) Inline(program, version, procedure uint32) bool {
	inline := func(h xprt.Handler) bool {
		inliner, ok := h.(xprt.InlineHandler)
		return ok && inliner.Inline(program, version, procedure)
	}
	return inline(s.Handler) && (s.Plain == nil || inline(s.Plain))
}

// ServeRPC implements [xprt.Handler].
func (s *Server) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	s.once.Do(s.init)
	var call rpcmsg.Call
	body, err := call.Parse(req.Msg)
	switch {
	case err != nil:
		refusal := call.Refusal(err)
		resp.Msg = refusal.Append(resp.Msg)
		return
	case call.Cred.Flavor == rpcmsg.AuthGSS:
	case s.Plain != nil:
		s.Plain.ServeRPC(ctx, req, resp)
		return
	case call.Procedure == 0:
		s.Handler.ServeRPC(ctx, req, resp)
		return
	default:
		s.deny(req, resp, rpcmsg.AuthTooWeak, errors.New("it has no RPCSEC_GSS"))
		return
	}

	cred, ok := parseCredential(call.Cred.Body)
	m := plain{req.Msg, req.Payloads, body}
	switch {
	case !ok, cred.proc > procDestroy, cred.proc != procData && call.Procedure != 0:
		s.deny(req, resp, rpcmsg.AuthBadCred, errors.New("its credential is not one of RPCSEC_GSS version 1"))
	case checkPayloads(m) != nil:
		s.deny(req, resp, rpcmsg.AuthBadCred, errors.New("a Read chunk lies inside its RPC header"))
	case cred.proc == procInit:
		s.create(req, resp, m)
	case cred.proc == procContinueInit:
		s.deny(req, resp, rpcmsg.AuthRejectedCred, errors.New("it continues a context, which Kerberos never needs"))
	default:
		s.serve(ctx, req, resp, &call, cred, m)
	}
}

func (s *Server) warn(message string, req *xprt.Request, cause error) {
	s.log.Log(slog.LevelWarn, message, slog.String("peer", req.RemoteAddr.String()), slog.String("cause", cause.Error()))
}

func (s *Server) deny(req *xprt.Request, resp *xprt.Response, stat uint32, cause error) {
	if cause != nil {
		s.warn("call refused", req, cause)
	}
	denial := rpcmsg.Reply{XID: be.Uint32(req.Msg), Denied: true, Stat: rpcmsg.AuthError, AuthStat: stat}
	resp.Msg = denial.Append(resp.Msg)
}

// whole returns the message with its payloads in their places.
func (m plain) whole() []byte {
	if len(m.payloads) == 0 {
		return m.msg
	}
	return rpcmsg.AppendWhole(nil, m.msg, m.payloads)
}

// create answers a token (RFC 2203, section 5.2.3).
func (s *Server) create(req *xprt.Request, resp *xprt.Response, m plain) {
	xid := be.Uint32(req.Msg)
	arg, err := parseXDR[initArg](m.whole()[m.body:])
	if err != nil {
		s.warn("context refused", req, err)
		resp.Msg = rpcmsg.AppendAccepted(resp.Msg, xid, rpcmsg.GarbageArgs)
		return
	}
	answer, keys, caller, err := s.Acceptor.Accept(arg.Token)
	res := initRes{Major: answer.Major, Minor: answer.Minor, Token: answer.Token}
	if err != nil {
		s.warn("context refused", req, err)
		resp.Msg = appendXDR(rpcmsg.AppendAccepted(resp.Msg, xid, rpcmsg.Success), res)
		return
	}

	e := &entry{context: keys, caller: caller}
	mac := hmac.New(sha256.New, s.secret[:])
	mac.Write([]byte(caller.Principal))
	copy(e.tag[:], mac.Sum(nil))
	limit := s.MaxContexts
	if limit <= 0 {
		limit = defaultMaxContexts
	}
	s.contexts.add(e, limit)

	res.Handle, res.Window = e.handle[:], window
	resp.Msg = protection{context: keys}.appendAccepted(resp.Msg, xid, window)
	resp.Msg = appendXDR(rpcmsg.AppendWords(resp.Msg, rpcmsg.Success), res)
}

// authenticate checks a call's header (RFC 2203, section 5.3.3). It returns the
// call's context, or else why it is denied. What happens to every client in the
// normal course of things has no cause for the log.
func (s *Server) authenticate(msg []byte, call *rpcmsg.Call, cred credential) (e *entry, stat uint32, cause error) {
	if !cred.service.valid() {
		return nil, rpcmsg.AuthBadCred, fmt.Errorf("it asks for the unknown service %d", uint32(cred.service))
	}
	if e = s.contexts.find(cred.handle); e == nil {
		return nil, authCredProblem, nil
	}
	signed := msg[:credAt+8+rpcmsg.Padded(len(call.Cred.Body))]
	if call.Verf.Flavor != rpcmsg.AuthGSS {
		return nil, rpcmsg.AuthBadVerf, errors.New("its header is not signed")
	}
	if err := e.context.VerifyMIC(call.Verf.Body, signed); err != nil {
		return nil, authCredProblem, fmt.Errorf("its header: %w", err)
	}
	now := time.Now()
	switch {
	case !now.Before(e.context.Expiry()):
		s.contexts.remove(e)
		return nil, authCtxProblem, nil
	case cred.seq >= maxSeq:
		return nil, authCtxProblem, nil
	case !e.window.admit(cred.seq):
		// The RFC drops such a call. Over RDMA that would cost the client a credit, and
		// a client that has only been overtaken recovers from this denial at once.
		return nil, authCtxProblem, fmt.Errorf("its number %d from %s is a replay, or is behind the window", cred.seq, e.caller.Principal)
	case cred.service < s.Least && cred.proc == procData:
		return nil, rpcmsg.AuthTooWeak, fmt.Errorf("%s uses %v, and %v is the least allowed", e.caller.Principal, cred.service, s.Least)
	}
	e.used.Store(now.UnixNano())
	return e, 0, nil
}

// serve answers a call that names a context.
func (s *Server) serve(ctx context.Context, req *xprt.Request, resp *xprt.Response, call *rpcmsg.Call, cred credential, m plain) {
	e, stat, cause := s.authenticate(req.Msg, call, cred)
	if e == nil {
		s.deny(req, resp, stat, cause)
		return
	}
	p := protection{e.context, cred.service}
	if cred.proc == procDestroy {
		s.contexts.remove(e)
		resp.Msg = rpcmsg.AppendWords(p.appendAccepted(resp.Msg, call.XID, cred.seq), rpcmsg.Success)
		return
	}
	c := newServerCall()
	c.req = *req
	if err := c.open(p, cred.seq, call, e, m); err != nil {
		s.warn("call refused", req, fmt.Errorf("the arguments from %s: %w", e.caller.Principal, err))
		resp.Msg = rpcmsg.AppendWords(p.appendAccepted(resp.Msg, call.XID, cred.seq), rpcmsg.GarbageArgs)
		return
	}
	s.Handler.ServeRPC(&callerContext{ctx, &e.caller, cred.service}, &c.req, resp)
	// A Write chunk would take a payload out of a signed body, which is not allowed.
	c.seal(p, cred.seq, call.XID, resp, p.service == None || len(req.WriteChunks) == 0)
}

// A callerContext is a handler's context. It is a call's only allocation.
type callerContext struct {
	context.Context
	caller  *Caller
	service Service
}

type callerKey struct{}

// Value implements [context.Context].
func (c *callerContext) Value(key any) any {
	if key == (callerKey{}) {
		return c
	}
	return c.Context.Value(key)
}

// CallerOf returns who sent the call that a handler is serving, given the handler's
// context. It reports false unless a [Server] has authenticated the call.
func CallerOf(ctx context.Context) (Caller, bool) {
	c, ok := ctx.Value(callerKey{}).(*callerContext)
	if !ok {
		return Caller{}, false
	}
	caller := *c.caller
	caller.Service = c.service
	return caller, true
}

// A serverCall is the memory of one authenticated call.
type serverCall struct {
	req     xprt.Request // as the handler sees it
	reply   sealed
	done    func() // the handler's
	release func() // recycle, bound once
}

var serverCalls sync.Pool

func newServerCall() *serverCall {
	c, ok := serverCalls.Get().(*serverCall)
	if !ok {
		c = new(serverCall)
		c.release = c.recycle
	}
	return c
}

func (c *serverCall) recycle() {
	if c.done != nil {
		c.done()
	}
	c.reply.release()
	c.req, c.done = xprt.Request{}, nil
	if !race.Enabled { // which then reports a handler that keeps the Request
		serverCalls.Put(c)
	}
}

// open checks the call's body, and makes the Request for the handler.
func (c *serverCall) open(p protection, seq uint32, call *rpcmsg.Call, e *entry, m plain) error {
	if p.service != None {
		m = plain{msg: m.whole(), body: m.body}
		c.req.WriteChunks = nil
	}
	start, end, err := p.open(seq, m.msg, m.body)
	if err != nil {
		return err
	}
	var room [rpcmsg.MinCallLen + tagLen]byte
	header := rpcmsg.AppendWords(room[:0], call.XID, rpcmsg.TypeCall, rpcmsg.RPCVersion, call.Program, call.Version, call.Procedure)
	header = append(rpcmsg.AppendWords(header, rpcmsg.AuthNone, tagLen), e.tag[:]...)
	header = rpcmsg.AppendWords(header, uint32(p.service), rpcmsg.AuthNone, 0)

	c.req.Msg, c.req.Payloads = withHeader(header, m.msg, start, end), nil
	for _, payload := range m.payloads {
		payload.Position -= start - len(header)
		c.req.Payloads = append(c.req.Payloads, payload)
	}
	c.req.MaxReply = max(c.req.MaxReply-p.overhead(), 0)
	return nil
}

// seal replaces the handler's reply by its protected form. That is a copy, since
// the handler's buffers may be a cache's.
func (c *serverCall) seal(p protection, seq, xid uint32, resp *xprt.Response, apart bool) {
	var header rpcmsg.Reply
	body, err := header.Parse(resp.Msg)
	m := plain{resp.Msg, resp.Payloads, body}
	switch {
	case err != nil, header.XID != xid, checkPayloads(m) != nil:
		resp.Msg, resp.Payloads = nil, nil // The transport reports that the handler failed.
		return
	case header.Denied:
		return
	case header.Stat != rpcmsg.Success: // Only results are protected.
		p.service = None
		m = plain{msg: resp.Msg[:body], body: rpcmsg.MinReplyLen + rpcmsg.Padded(len(header.Verf.Body))}
	}
	c.reply.memory = resp.Memory
	c.reply.seal(p, seq, m, apart, 0, func(b []byte) []byte {
		return rpcmsg.AppendWords(p.appendAccepted(b, xid, seq), header.Stat)
	})
	c.done = resp.Done
	resp.Msg, resp.Payloads, resp.Done = c.reply.msg, c.reply.payloads, c.release
}
