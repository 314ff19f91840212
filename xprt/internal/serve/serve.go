// Package serve has what the servers on RDMA and on streams share with each
// other, and with the handlers of this module that stand between a server and the
// application: the reply cache and the gateways.
package serve

// An Origin ties a call to the connection that it came on. The zero value is that
// of a call which came to no server of this module.
type Origin struct {
	Conn Conn

	// Repeats is set by a reply cache, which holds back the repeats of the call.
	Repeats *Repeats
}

// A Conn is a connection of either kind of server.
type Conn interface {
	// Reclaimed returns a channel that is closed when the connection has ended,
	// and the memory that its calls still hold is wanted for other clients.
	Reclaimed() <-chan struct{}
}
