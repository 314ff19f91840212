package iwarp

import "time"

// setDeadPeerTimeout leaves a peer that goes silent while there is data for it to
// the system's own limit on retransmission.
func setDeadPeerTimeout(int, time.Duration) error { return nil }
