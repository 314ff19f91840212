package policy

import "time"

const (
	// A small first grant is this or a quarter of the most, whichever is more. Only a reply
	// can raise it, so that many calls which all block hold up the connection.
	firstGrant = 16

	// A server cannot see the calls that are on the wire. So it also takes a
	// grant's worth of calls within busyTime to mean that the grant is in use.
	busyTime = 100 * time.Millisecond
)

// A Grant is how many calls a server lets a client have in flight. On a NIC every credit
// holds a receive buffer, which cannot be taken back. So there a connection starts with a
// small grant, which doubles whenever the client seems to be using it.
type Grant struct {
	Credits, Max int

	// While Credits can still grow, calls counts those that came after the time since.
	calls int
	since time.Time
}

// NewGrant returns a grant that may reach most, and starts there unless small is set.
func NewGrant(most int, small bool) Grant {
	if small {
		return Grant{Credits: min(most, max(firstGrant, most/4)), Max: most}
	}
	return Grant{Credits: most, Max: most}
}

// Review counts a call that has asked for that many credits, and that makes unanswered
// calls in all. It reports whether it has raised the grant.
func (g *Grant) Review(now time.Time, asked uint32, unanswered int) bool {
	if now.Sub(g.since) > busyTime {
		g.calls, g.since = 0, now
	}
	g.calls++
	switch {
	case asked <= uint32(g.Credits):
		return false
	case g.calls < g.Credits && 2*unanswered <= g.Credits:
		return false
	}
	g.Credits, g.since = min(2*g.Credits, g.Max), time.Time{}
	return true
}
