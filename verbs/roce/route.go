package roce

import "github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"

// A route chooses the UDP source port of a connection's packets. Switches pick
// one of several links by it, so connections should differ in it.
//
// But a stateful firewall lets packets in only as replies, and RoCE's replies
// all go to port 4791. They pass only if both ends also send from 4791. So the
// dialling side tries a port of its own, and falls back to 4791 for good if that
// brings no answer, or one from 4791. The accepting side follows whatever the dialling side does.
type route struct {
	own       uint16 // the connection's own port; 4791 on loopback, which has one link
	spread    bool   // packets leave from own
	following bool   // this is the accepting side
	proven    bool   // a packet has come from a port other than 4791
}

func (r *route) port() uint16 {
	if r.spread {
		return r.own
	}
	return wire.Port
}

// heard notes the source port of a packet from the peer.
func (r *route) heard(port uint16) {
	r.proven = r.proven || port != wire.Port
	if r.following || (r.spread && !r.proven) {
		r.spread = port != wire.Port
	}
}

// timedOut notes that a request has had no answer.
func (r *route) timedOut() {
	if !r.following && !r.proven {
		r.spread = false
	}
}
