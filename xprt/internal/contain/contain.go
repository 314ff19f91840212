// Package contain runs the application's code so that a panic or a Goexit in it
// costs only the call at hand. A peer chooses what that code is called with.
package contain

import (
	"errors"
	"fmt"
	"runtime/debug"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
)

// Panic turns a panic into *err, with its stack. It must itself be deferred.
func Panic(err *error) {
	if p := recover(); p != nil {
		*err = cause(p)
	}
}

// ErrGoexit is the failure of code that called [runtime.Goexit], as
// [testing.T.Fatal] does.
var ErrGoexit = errors.New("it ended its goroutine with runtime.Goexit")

// Run calls f, and then always calls then: with nil, with f's panic, or with
// [ErrGoexit]. Nothing can stop a Goexit, so in that case Run does not return,
// and only deferred calls run after then.
func Run(f func(), then func(error)) {
	if returned(f, then) {
		then(nil)
	}
}

// returned reports whether f did. If not, it has called failed with the reason.
func returned(f func(), failed func(error)) (ok bool) {
	defer func() {
		if !ok {
			failed(cause(recover()))
		}
	}()
	f()
	return true
}

// cause is the error for what recover gave in code that did not return.
func cause(recovered any) error {
	if recovered == nil {
		return ErrGoexit
	}
	return fmt.Errorf("panic: %v\n%s", recovered, debug.Stack())
}

// An Inliner has the method that xprt.InlineHandler adds to a handler.
type Inliner interface {
	Inline(program, version, procedure uint32) bool
}

// Inline asks h, which may be nil, whether a call may run on the goroutine that
// reads its connection. If h panics or ends the goroutine, Inline calls failed,
// which must see to the call, and ok is false.
func Inline(h Inliner, call []byte, failed func(error)) (inline, ok bool) {
	// RPCSEC_GSS makes a context by procedure 0, but reads a file of keys to do so.
	if h == nil || rpcmsg.ControlsContext(call) {
		return false, true
	}
	defer func() {
		if !ok {
			failed(cause(recover()))
		}
	}()
	m := rpcmsg.MethodOf(call)
	return h.Inline(m.Program, m.Version, m.Procedure), true
}
