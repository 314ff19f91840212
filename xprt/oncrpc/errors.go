package oncrpc

import (
	"errors"
	"fmt"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// A server's refusals, with [VersionError] and [AuthError]. A call returns
// them, and a handler returns them, wrapped or not, to refuse a call.
var (
	ErrProgUnavail = errors.New("oncrpc: the server does not have this program (PROG_UNAVAIL)")
	ErrProcUnavail = errors.New("oncrpc: the server does not have this procedure (PROC_UNAVAIL)")
	ErrGarbageArgs = errors.New("oncrpc: the server could not decode the arguments (GARBAGE_ARGS)")

	// ErrSystem also matches [xprt.ErrMayHaveRun]: a handler that fails half
	// way gives it, and so does a gateway that has lost its server.
	ErrSystem error = systemError{}
)

type systemError struct{}

func (systemError) Error() string { return "oncrpc: the server failed (SYSTEM_ERR)" }
func (systemError) Unwrap() error { return xprt.ErrMayHaveRun }

var refusals = [...]error{
	rpcmsg.ProgUnavail: ErrProgUnavail,
	rpcmsg.ProcUnavail: ErrProcUnavail,
	rpcmsg.GarbageArgs: ErrGarbageArgs,
	rpcmsg.SystemErr:   ErrSystem,
}

// A VersionError says that the server lacks the version that was called.
type VersionError struct {
	// RPC says that the version is that of the RPC protocol (RPC_MISMATCH)
	// rather than the program's (PROG_MISMATCH).
	RPC bool

	// Low and High are the versions on offer, or 0 if the server did not say.
	Low, High uint32
}

func (e VersionError) Error() string {
	what, code := "the program", "PROG_MISMATCH"
	if e.RPC {
		what, code = "RPC", "RPC_MISMATCH"
	}
	switch e.High {
	case 0:
		return fmt.Sprintf("oncrpc: the server does not have this version of %s (%s)", what, code)
	case e.Low:
		return fmt.Sprintf("oncrpc: the server has only version %d of %s (%s)", e.Low, what, code)
	}
	return fmt.Sprintf("oncrpc: the server has only versions %d to %d of %s (%s)", e.Low, e.High, what, code)
}

// An AuthError is the auth_stat with which a server denied a call.
type AuthError uint32

// The reasons that a server commonly gives.
const (
	AuthBadCred      AuthError = 1 // the credential is malformed
	AuthRejectedCred AuthError = 2 // the server does not take this credential
	AuthBadVerf      AuthError = 3 // the verifier is malformed
	AuthTooWeak      AuthError = 5 // the server wants a stronger flavor
)

var authNames = [...]string{"AUTH_OK", "AUTH_BADCRED", "AUTH_REJECTEDCRED", "AUTH_BADVERF",
	"AUTH_REJECTEDVERF", "AUTH_TOOWEAK", "AUTH_INVALIDRESP", "AUTH_FAILED"}

func (e AuthError) Error() string {
	if e < AuthError(len(authNames)) {
		return fmt.Sprintf("oncrpc: the server refused the credential (%s)", authNames[e])
	}
	return fmt.Sprintf("oncrpc: the server refused the credential (auth_stat %d)", uint32(e))
}

// ReplyError returns the error that [Client.Do] gives for the header of an encoded
// reply, which is nil if the server ran the call. It is for those who make raw calls.
func ReplyError(reply []byte) error {
	var header rpcmsg.Reply
	if _, err := header.Parse(reply); err != nil {
		return badReply(err)
	}
	return refusalOf(&header)
}

// refusalOf returns the error that a reply's header stands for, or nil.
func refusalOf(r *rpcmsg.Reply) error {
	switch {
	case r.Denied && r.Stat == rpcmsg.AuthError:
		return AuthError(r.AuthStat)
	case r.Denied || r.Stat == rpcmsg.ProgMismatch:
		return VersionError{RPC: r.Denied, Low: r.Low, High: r.High}
	case r.Stat >= uint32(len(refusals)):
		return badReply(fmt.Errorf("its accept_stat is %d", r.Stat))
	}
	return refusals[r.Stat]
}

// headerFor is the inverse of refusalOf. ok is false if err is not a refusal.
func headerFor(err error) (r rpcmsg.Reply, ok bool) {
	if e, ok := errors.AsType[AuthError](err); ok {
		return rpcmsg.Reply{Denied: true, Stat: rpcmsg.AuthError, AuthStat: uint32(e)}, true
	}
	if e, ok := errors.AsType[VersionError](err); ok {
		r = rpcmsg.Reply{Stat: rpcmsg.ProgMismatch, Low: e.Low, High: e.High}
		if e.RPC {
			r.Denied, r.Stat = true, rpcmsg.RPCMismatch
		}
		return r, true
	}
	for stat, refusal := range refusals {
		if refusal != nil && errors.Is(err, refusal) {
			return rpcmsg.Reply{Stat: uint32(stat)}, true
		}
	}
	return rpcmsg.Reply{Stat: rpcmsg.SystemErr}, false
}

func badReply(cause error) error {
	if errors.Is(cause, xprt.ErrBadReply) {
		return fmt.Errorf("%w (%w)", cause, xprt.ErrMayHaveRun)
	}
	return fmt.Errorf("oncrpc: %w: %w (%w)", xprt.ErrBadReply, cause, xprt.ErrMayHaveRun)
}

func invalidCall(cause error) error {
	return fmt.Errorf("oncrpc: %w: %w", xprt.ErrInvalidCall, cause)
}
