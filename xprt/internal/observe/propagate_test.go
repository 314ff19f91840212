package observe

import (
	"slices"
	"testing"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt/internal/worklock"
)

// A queuePair has only its completion queues' IDs.
type queuePair struct {
	verbs.QP
	sendCQ, recvCQ uint32
}

func (q queuePair) Info() verbs.Info {
	return verbs.Info{Provider: memlink.New(), SendCQ: q.sendCQ, RecvCQ: q.recvCQ}
}

// open returns a connection of a new Observer, which the test's end closes.
func open(t testing.TB, s Settings, role Role) *Conn {
	o := New(s, Source{Role: role, Addr: "server:1", ErrorType: func(error) string { return "_OTHER" }})
	t.Cleanup(func() { o.Close(t.Context()) })
	c := o.Open(queuePair{nil, 1, 2}, new(worklock.Mutex[int]), new(Counters))
	c.Connected()
	return c
}

func TestOnlyAnAcceptanceTurnsTrailersOn(t *testing.T) {
	settings, padding := Settings{Propagate: true}, make([]byte, 40)
	client, other, server := open(t, settings, Client), open(t, settings, Client), open(t, settings, Server)
	offer := client.AppendOffer([]byte("RFC 8797"))
	for _, echo := range [][]byte{offer, slices.Concat(offer, padding), slices.Concat(offer, offer)} {
		if client.Agree(echo); client.Propagates() {
			t.Fatalf("%q was taken for an acceptance", echo)
		}
	}
	server.Agree(slices.Concat(offer, padding))
	answer := slices.Concat(server.AppendOffer([]byte("RFC 8797")), padding)
	client.Agree(answer)
	other.Agree(answer)
	if !client.Propagates() || server.seed != client.seed || other.Propagates() {
		t.Errorf("after %q the seeds are %x, %x and %x", answer, client.seed, server.seed, other.seed)
	}
}
