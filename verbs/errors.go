package verbs

import "errors"

// Errors that providers wrap. A request or an ability that a provider lacks is
// refused with an error that matches [errors.ErrUnsupported] and names it.
var (
	// ErrQueueFull says that a work queue has no free slot.
	ErrQueueFull = errors.New("work queue is full")

	// ErrWouldBlock says that [MR.Map] may succeed later: when it is called without
	// [NoWait], or when other keys have given back the memory that they lock.
	ErrWouldBlock = errors.New("the buffer cannot be registered at once")

	// ErrInvalidRequest says that a work request failed a check at posting time.
	ErrInvalidRequest = errors.New("invalid work request")

	// ErrRefused says that the host was reached and nothing listens on the port.
	ErrRefused = errors.New("connection refused")

	// ErrRejected says that a listener turned the connection down.
	ErrRejected = errors.New("connection rejected by the peer")

	// ErrMTU says that the peer's link, or a link on the path, cannot carry
	// packets as large as this side's.
	ErrMTU = errors.New("the MTU is too large")

	// ErrDisconnected says that the peer ended the connection.
	ErrDisconnected = errors.New("the peer disconnected")
)

// An OpError says which provider failed to set up a connection or a listener, and
// with which address. Errors that concern no address, such as a missing device
// or a bad setting, are not of this type.
type OpError struct {
	Provider string

	// Op is "dial", "connect", "probe", "listen" or "accept".
	Op string

	// Addr is the peer's address, or for "listen" the local one.
	Addr string

	// Err is the cause.
	Err error
}

func (e *OpError) Error() string {
	return e.Provider + ": " + e.Op + " " + e.Addr + ": " + e.Err.Error()
}

// Unwrap returns Err.
func (e *OpError) Unwrap() error { return e.Err }
