package verbs

import "errors"

// Errors that providers wrap. A request or an ability that a provider lacks is
// refused with an error that matches [errors.ErrUnsupported] and names it.
var (
	// ErrQueueFull says that a work queue has no free slot.
	ErrQueueFull = errors.New("work queue is full")

	// ErrInvalidRequest says that a work request failed a check at posting time.
	ErrInvalidRequest = errors.New("invalid work request")

	// ErrRefused says that the host was reached and nothing listens on the port.
	ErrRefused = errors.New("connection refused")

	// ErrRejected says that a listener turned the connection down.
	ErrRejected = errors.New("connection rejected by the peer")

	// ErrDisconnected says that the peer ended the connection.
	ErrDisconnected = errors.New("the peer disconnected")
)
