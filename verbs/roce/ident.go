package roce

import "time"

// An identTracker judges the IPv4 identifications of another implementation.
//
// The ICRC covers the identification, which a socket does not show, so it is worked
// out from the ICRC. One damaged packet in 65,536 then seems sound, with some other
// identification, and there is no UDP checksum to catch it. But senders count: rxe
// adds one for each packet to a host, and up to one for each idle millisecond. So data
// is believed only if its identification is near the last one.
//
// A packet with no data is always believed, and sets the count. That is how a true
// jump is told from damage. A sender that keeps jumping does not count in any way that
// can be followed, and is left with the 16 bits of the check that remain.
type identTracker struct {
	last     uint16
	at       time.Duration // when last came; 0 before the first packet
	arrivals uint32        // the socket's count of packets then
	jumped   time.Duration // when the count last jumped, or 0
	erratic  bool          // it had also jumped shortly before that
}

const (
	// identSlack allows for packets that were lost or overtaken.
	identSlack = 128

	// jumpMemory is for how long a jump is remembered.
	jumpMemory = 10 * time.Second
)

// believes reports whether p is to be taken as sound.
func (t *identTracker) believes(p *arrival) bool {
	// The socket's other packets may have come from the same count.
	ahead := identSlack + int64(p.number-t.arrivals) + (p.at - t.at).Milliseconds()
	near := int64(p.id-t.last) <= ahead || t.last-p.id <= identSlack
	recently := t.jumped != 0 && p.at-t.jumped < jumpMemory
	switch {
	case near || t.at == 0:
	case len(p.payload) == 0, t.erratic && recently:
		t.erratic, t.jumped = recently, p.at
	default:
		return false
	}
	t.last, t.at, t.arrivals = p.id, p.at, p.number
	return true
}
