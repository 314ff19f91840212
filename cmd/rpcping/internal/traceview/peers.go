package traceview

import (
	"cmp"
	"net"
	"slices"
	"time"
)

// A Path says how the network behaved on one connection.
type Path struct {
	RoundTrip time.Duration

	// Retransmits shows loss in what an end sent, and the next three in what it received.
	Retransmits, OutOfOrder, SocketDrops, PortErrors int64
	PortCongestion                                   int64
}

// include makes p cover other too. Their counts overlap, so they do not add up.
func (p *Path) include(other Path) {
	p.RoundTrip = max(p.RoundTrip, other.RoundTrip)
	p.Retransmits = max(p.Retransmits, other.Retransmits)
	p.OutOfOrder = max(p.OutOfOrder, other.OutOfOrder)
	p.SocketDrops = max(p.SocketDrops, other.SocketDrops)
	p.PortErrors = max(p.PortErrors, other.PortErrors)
	p.PortCongestion = max(p.PortCongestion, other.PortCongestion)
}

// A Link is a connection as one end names it. Local is known only at a client.
type Link struct{ Peer, Local string }

// Link is the call's connection, as its server saw it if that is known. So the
// peer is the client, unless only the client was traced.
func (c Call) Link() Link {
	switch {
	case c.Server != nil && c.Server.link.Peer != "":
		return c.Server.link
	case c.Client != nil:
		return c.Client.link
	}
	return Link{}
}

// Involves reports whether either end of the call has this host, or host and port.
func (c Call) Involves(addr string) bool {
	for _, e := range []*End{c.Client, c.Server} {
		if e != nil && (isAt(e.link.Peer, addr) || isAt(e.link.Local, addr)) {
			return true
		}
	}
	return false
}

func isAt(hostPort, addr string) bool {
	host, _, _ := net.SplitHostPort(hostPort)
	return hostPort != "" && (addr == hostPort || addr == host || addr == "["+host+"]")
}

// A Peer sums up the calls on one link.
type Peer struct {
	Link
	Calls         int
	Mean, Longest time.Duration
	Mostly        Part

	// Errors counts the calls that failed by their error, and Hung those that were
	// unanswered for long by what they waited for.
	Errors, Hung map[string]int

	Path Path

	// Lossy says that more than the odd packet was lost.
	Lossy bool
}

// LossIsTheCause reports whether the calls' time went to a path that loses packets.
func (p *Peer) LossIsTheCause() bool {
	return p.Lossy && (p.Mostly == Wire || p.Mostly == WireAndServer)
}

// ByPeer sums up the calls whose peer is known, the slowest peer first. files
// are those that the calls came from.
func ByPeer(calls []Call, files []*File) (peers []*Peer) {
	links := map[Link][]Call{}
	for _, c := range calls {
		if link := c.Link(); link.Peer != "" {
			links[link] = append(links[link], c)
		}
	}
	for link, calls := range links {
		p := &Peer{Link: link, Errors: map[string]int{}, Hung: map[string]int{}}
		for _, f := range files {
			p.Path.include(f.paths[link])
		}
		p.add(calls)
		peers = append(peers, p)
	}
	slices.SortFunc(peers, func(a, b *Peer) int {
		return cmp.Or(cmp.Compare(b.Mean, a.Mean), cmp.Compare(a.Peer, b.Peer), cmp.Compare(a.Local, b.Local))
	})
	return peers
}

func (p *Peer) add(calls []Call) {
	const (
		packetSize = 1460 // on Ethernet, and so a guess
		oddLosses  = 2    // as a busy machine sends a few packets again for no reason
		lossyShare = 1000 // One packet in so many is enough to slow a connection.
	)
	var (
		total   time.Duration
		parts   Breakdown
		packets int64
	)
	for _, c := range calls {
		main := c.Main()
		total, p.Longest = total+main.Duration, max(p.Longest, main.Duration)
		packets += 2 + main.bytes/packetSize
		for part, d := range c.Breakdown() {
			parts[part] += d
		}
		for _, e := range []*End{c.Client, c.Server} {
			if e != nil {
				p.Path.include(e.path)
			}
		}
		if failure := c.Error(); failure != "" {
			p.Errors[failure]++
		}
		if main.hung() {
			p.Hung[cmp.Or(cmp.Or(c.Server, main).WaitingFor, main.WaitingFor)]++
		}
	}
	p.Calls, p.Mean, p.Mostly = len(calls), total/time.Duration(len(calls)), parts.Largest()
	losses := max(p.Path.Retransmits, p.Path.OutOfOrder, p.Path.SocketDrops, p.Path.PortErrors)
	p.Lossy = losses > oddLosses && losses >= packets/lossyShare
}
