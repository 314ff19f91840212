package gss

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// This file has the client's control procedures, which create and destroy a context
// (RFC 2203, sections 5.2 and 5.4).

// maxInitReply is several times what Kerberos needs, and always fits inline.
const maxInitReply = 960

// An absentError says that the server lacks the program or the version by which a
// context was to be made.
type absentError struct {
	method rpcmsg.Method
	reply  rpcmsg.Reply
}

func (e *absentError) Error() string {
	return fmt.Sprintf("gss: the server lacks version %d of program %d", e.method.Version, e.method.Program)
}

func (e *absentError) concerns(m rpcmsg.Method) bool {
	return m.Program == e.method.Program && m.Version == e.method.Version
}

// create makes a context. A token that the server refuses is followed by one more,
// since the first may have been sent twice, which makes it a replay, or have waited
// long for a connection, or carry a ticket for a key that the server has since changed.
func (s *sessions) create(ctx context.Context, method rpcmsg.Method) (*session, error) {
	for last := false; ; last = true {
		token, finish, err := s.cfg.Initiator.Initiate(ctx, s.cfg.Target)
		if err != nil {
			return nil, s.authError(err)
		}
		res, verifier, err := s.callInit(ctx, method, token)
		if err != nil {
			return nil, err
		}
		keys, err := finish(Answer{res.Major, res.Minor, res.Token})
		if err == nil {
			err = checkInit(keys, res, verifier)
		}
		switch {
		case err == nil:
			made := &session{context: keys, handle: res.Handle, window: res.Window, method: method}
			made.inFlight.prev, made.inFlight.next = &made.inFlight, &made.inFlight
			made.next.Store(1)
			return made, nil
		case last:
			return nil, s.authError(err)
		}
	}
}

func (s *sessions) authError(cause error) error {
	return fmt.Errorf("gss: %w for %s: %w", ErrAuth, s.cfg.Target, cause)
}

// callInit sends a token, and returns the server's result and its verifier.
func (s *sessions) callInit(ctx context.Context, method rpcmsg.Method, token []byte) (res initRes, verifier []byte, err error) {
	msg := credential{proc: procInit, service: s.cfg.Service}.append(s.startCall(method))
	msg = appendXDR(rpcmsg.AppendWords(msg, rpcmsg.AuthNone, 0), initArg{token})
	reply, err := s.transport.RoundTrip(ctx, &xprt.Call{Msg: msg, MaxReply: maxInitReply})
	if err != nil {
		return res, nil, initError{err}
	}
	defer reply.Release()

	var header rpcmsg.Reply
	body, err := header.Parse(reply.Msg)
	switch {
	case err != nil:
	case header.Denied:
		err = fmt.Errorf("the server does not take RPCSEC_GSS (auth_stat %d); it needs a keytab, and on Linux gssproxy or rpc.svcgssd", header.AuthStat)
	case header.Stat == rpcmsg.ProgUnavail, header.Stat == rpcmsg.ProgMismatch:
		header.Verf = rpcmsg.Auth{}
		return res, nil, &absentError{method, header}
	case header.Stat != rpcmsg.Success:
		err = fmt.Errorf("the server answered the token with the RPC status %d", header.Stat)
	case body == len(reply.Msg):
		err = errors.New("the server ignores RPCSEC_GSS: it answered the token as it would a ping")
	default:
		res, err = parseXDR[initRes](reply.Msg[body:])
	}
	if err != nil {
		return res, nil, s.authError(err)
	}
	return res, append(verifier, header.Verf.Body...), nil
}

// startCall returns a call's header up to its credential.
func (s *sessions) startCall(m rpcmsg.Method) []byte {
	return rpcmsg.AppendWords(nil, s.transport.NextXID(), rpcmsg.TypeCall, rpcmsg.RPCVersion, m.Program, m.Version, m.Procedure)
}

// An initError is the transport's failure to carry a token. It matches whatever its
// cause does but [xprt.ErrMayHaveRun], since the calls that get it were not sent.
type initError struct{ cause error }

func (e initError) Error() string { return "gss: making a context: " + e.cause.Error() }

func (e initError) Is(target error) bool {
	return target != xprt.ErrMayHaveRun && errors.Is(e.cause, target)
}

func (e initError) As(target any) bool { return errors.As(e.cause, target) }

// checkInit checks the parts of the server's result that the mechanism does not see.
func checkInit(keys Context, res initRes, verifier []byte) error {
	switch {
	case len(res.Handle) > rpcmsg.MaxAuth-credLen:
		return fmt.Errorf("the server's handle has %d bytes, which no credential can hold", len(res.Handle))
	case res.Window == 0:
		return errors.New("the server's window has room for no call")
	case !time.Now().Before(keys.Expiry()):
		return errors.New("the context has ended already")
	}
	if err := keys.VerifyMIC(verifier, rpcmsg.AppendWords(nil, res.Window)); err != nil {
		return fmt.Errorf("the server's window: %w", err)
	}
	return nil
}

// destroy asks the server to forget a session that has no calls and gets no more. If
// that fails, the server forgets it when it ends.
func (s *sessions) destroy(old *session) {
	ctx, cancel := context.WithTimeout(context.Background(), destroyTimeout)
	defer cancel()
	// Servers disagree on whether its empty arguments are protected. With None, all are right.
	p := protection{old.context, None}
	msg := p.appendSigned(s.startCall(old.method), credential{procDestroy, old.next.Load(), None, old.handle})
	if reply, err := s.transport.RoundTrip(ctx, &xprt.Call{Msg: msg, AtMostOnce: true}); err == nil {
		reply.Release()
	}
}
