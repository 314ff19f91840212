package cli

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"strings"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/terminal"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// A Wording puts an error in a user's words. Each layer of the library says what
// it was doing and with which address, and a user needs to read that only once.
type Wording struct {
	addressSaid bool
	timeout     string // if set, it replaces Go's words for a deadline
}

// Of words err and all that it wraps. It switches on each error's own type,
// because errors.As would find only the first of the several that 'auto' reports.
func (w Wording) Of(err error) string {
	switch err := err.(type) {
	case wordedError:
		w.addressSaid = w.addressSaid || err.addressSaid
		w.timeout = cmp.Or(w.timeout, err.timeout)
		return w.Of(err.cause)
	case *xprt.OpError:
		return w.step(err.Op, err.Addr, "", err.Err)
	case *verbs.OpError:
		return w.step(err.Op, err.Addr, err.Provider+": ", err.Err)
	case *net.OpError:
		if w.addressSaid && err.Op == "dial" {
			return w.Of(err.Err)
		}
	}

	causes := causesOf(err)
	if w.timeout != "" {
		if len(causes) == 0 && (errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded)) {
			return w.timeout
		}
		// That a call with no reply may have run goes without saying.
		if len(causes) == 1 && errors.Is(err, xprt.ErrMayHaveRun) && !errors.Is(causes[0], xprt.ErrMayHaveRun) {
			return w.Of(causes[0])
		}
	}
	// Any other error keeps its own text around that of its causes.
	var text strings.Builder
	rest := err.Error()
	for _, cause := range causes {
		if before, after, found := strings.Cut(rest, cause.Error()); found {
			text.WriteString(before + w.Of(cause))
			rest = after
		}
	}
	return text.String() + rest
}

// step words the failure of an operation. A call's needs no address, since
// each command says which server it calls.
func (w Wording) step(op, addr, provider string, cause error) string {
	var head string
	switch {
	case w.addressSaid || op == "call":
	case op == "listen":
		head = "cannot listen on " + addr + ": "
	case op == "accept" || op == "callback":
		head = op + " " + addr + ": "
	default:
		head = "cannot connect to " + addr + ": "
	}
	w.addressSaid = true
	return head + provider + w.Of(cause)
}

func causesOf(err error) []error {
	if several, ok := err.(interface{ Unwrap() []error }); ok {
		return several.Unwrap()
	}
	if cause := errors.Unwrap(err); cause != nil {
		return []error{cause}
	}
	return nil
}

// A wordedError is an error with the wording to use for it.
type wordedError struct {
	Wording
	cause error
}

func (e wordedError) Error() string { return e.Of(e.cause) }
func (e wordedError) Unwrap() error { return e.cause }

// DialError words a failed dial so that it names the address, once.
func DialError(addr string, err error) error {
	return fmt.Errorf("cannot connect to %s: %w", addr, wordedError{Wording{addressSaid: true}, WithTLSHint(err)})
}

// WithTLSHint names the flag that cures a certificate from an unknown authority.
func WithTLSHint(err error) error {
	if errors.As(err, new(x509.UnknownAuthorityError)) {
		return fmt.Errorf("%w (--tls-ca)", err)
	}
	return err
}

// DialReason is why a dial failed, without the address.
func DialReason(err error) string { return Wording{addressSaid: true}.Of(err) }

// Explain puts a call's failure, and above all its timeout, in a user's words.
func (e *Env) Explain(err error) error {
	return expired(err, fmt.Sprintf("no reply within %v (--timeout)", e.Timeout))
}

// expired words err, with words in place of Go's for a deadline if err has one.
func expired(err error, words string) error {
	switch {
	case err == nil || err == ErrReported:
		return err
	case !errors.Is(err, context.DeadlineExceeded):
		words = ""
	}
	return wordedError{Wording{timeout: words}, err}
}

// OneLine makes text safe to print, and drops the library's names from it.
func OneLine(s string) string {
	return terminal.Safe(strings.NewReplacer("\n", "; ", "xprt: ", "", "oncrpc: ", "").Replace(s))
}

// WithoutPath drops the operation and the name from the front of an error.
func WithoutPath(err error) error {
	switch e := err.(type) {
	case *fs.PathError:
		return e.Err
	case *os.LinkError:
		return e.Err
	}
	return err
}
