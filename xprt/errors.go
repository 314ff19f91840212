package xprt

import (
	"context"
	"errors"
	"net"

	"github.com/xprtrdma/xprtrdma/xprt/internal/tcp"
)

// Errors to test for with [errors.Is]. A call on a closed client, or one that
// Close ends, matches [net.ErrClosed]. A cancelled or expired call matches its
// context's error, or [context.DeadlineExceeded] for [Call.Deadline].
var (
	// ErrMayHaveRun is matched by the error of every call that was handed to
	// a connection to send. A call whose error does not match it did not run.
	ErrMayHaveRun = errors.New("the call may have run")

	// ErrConnLost says that the connection ended and the call was not sent
	// again. The error also matches the provider's cause.
	ErrConnLost = errors.New("connection lost")

	// ErrChunk is the server's ERR_CHUNK.
	ErrChunk = errors.New("the server answered ERR_CHUNK: the call is over its limits, or the reply did not fit the room offered (see MaxReply and Sinks)")

	// ErrVersion is the server's ERR_VERS.
	ErrVersion = errors.New("the server does not speak RPC-over-RDMA version 1")

	// ErrBadReply says that a reply broke the protocol or did not match what
	// the call offered.
	ErrBadReply = errors.New("bad reply")

	// ErrInvalidCall says that a Call breaks the rules of its fields.
	ErrInvalidCall = errors.New("invalid call")

	// ErrTooLarge says that a call, or the reply it allows for, is over a limit.
	ErrTooLarge = errors.New("message too large")

	// ErrXIDInUse says that another call has the same XID. A cancelled call
	// keeps its XID until its reply comes or its connection ends.
	ErrXIDInUse = errors.New("a call with this XID is in flight")

	// ErrOverloaded says that Start refused a call, because [Config.MaxWaiting]
	// calls were waiting already.
	ErrOverloaded = errors.New("the client is overloaded")

	// ErrNoTLS says that a server did not accept the request for [Config.TLS].
	ErrNoTLS = tcp.ErrNoTLS

	// ErrServerClosed is what Serve returns after Shutdown or Close.
	ErrServerClosed = errors.New("xprt: server closed")
)

// A sentError is the failure of a call that was sent.
type sentError struct{ cause error }

func (e sentError) Error() string        { return e.cause.Error() + " (" + ErrMayHaveRun.Error() + ")" }
func (e sentError) Unwrap() error        { return e.cause }
func (e sentError) Is(target error) bool { return target == ErrMayHaveRun }

// errorTypes are the values of the error.type attribute. The first match counts.
var errorTypes = []struct {
	err  error
	name string
}{
	{context.Canceled, "canceled"},
	{context.DeadlineExceeded, "timeout"},
	{ErrConnLost, "connection_lost"},
	{ErrChunk, "err_chunk"},
	{errRefused, "err_chunk"},
	{ErrVersion, "err_vers"},
	{ErrBadReply, "bad_reply"},
	{ErrTooLarge, "too_large"},
	{ErrOverloaded, "overloaded"},
	{errHandler, "handler"},
	{net.ErrClosed, "closed"},
}

func errorType(err error) string {
	for _, t := range errorTypes {
		if errors.Is(err, t.err) {
			return t.name
		}
	}
	return "_OTHER"
}

var errNoProvider = errors.New("xprt: the provider is nil; provider.Auto() chooses one")

// An OpError is the error of [Dial], of [Listen] and of a call. Like
// [net.OpError], it says what was being done and with which address.
type OpError struct {
	// Op is "dial", "listen", "call", or "callback" for a call on the backchannel.
	Op string

	// Addr is the server's address as it was given, with its port. For a
	// callback it is the client's.
	Addr string

	// Err is the cause.
	Err error
}

func (e *OpError) Error() string { return "xprt: " + e.Op + " " + e.Addr + ": " + e.Err.Error() }

// Unwrap returns Err.
func (e *OpError) Unwrap() error { return e.Err }

// Timeout reports whether the cause is that time ran out.
func (e *OpError) Timeout() bool {
	var cause interface{ Timeout() bool }
	return errors.As(e.Err, &cause) && cause.Timeout()
}
