// Package serve has what the servers on RDMA and on streams share with each
// other, and with the handlers of this module that stand between a server and the
// application: the reply cache and the gateways.
package serve

import (
	"fmt"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt/internal/contain"
)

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

// Check takes what a handler has left in *msg and *payloads as its reply to the call with
// that XID, and fault, which is how the handler failed, if it did. It returns the length
// of the whole reply. After a fault, or if the reply is malformed or over the limit, the
// reply becomes SYSTEM_ERR and err says why.
func Check[P rpcmsg.Payload](xid uint32, msg *[]byte, payloads *[]P, limit int, fault error) (size int64, err error) {
	if err = fault; err == nil {
		size, err = rpcmsg.CheckReply(xid, *msg, *payloads)
	}
	if err == nil && size > int64(limit) {
		err = fmt.Errorf("a reply of %d bytes is over MaxMessage, %d", size, limit)
	}
	if err != nil {
		*msg, *payloads = rpcmsg.AppendAccepted(nil, xid, rpcmsg.SystemErr), nil
		size = int64(len(*msg))
	}
	return size, err
}

// Finish calls a response's Done, which may be nil, and returns its panic.
func Finish(done func()) (err error) {
	if done != nil {
		defer contain.Panic(&err)
		done()
	}
	return nil
}
