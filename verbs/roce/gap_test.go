package roce

import "testing"

func TestHeldPacketsAreBounded(t *testing.T) {
	var n nic
	var g gap
	p := &arrival{payload: make([]byte, 4096)}
	for psn := uint32(2 * maxHeldAhead); psn > 0; psn-- {
		g.hold(&n, p, psn, 0)
	}
	if size := len(g.held) * len(p.payload); size > maxHeldBytes || size < maxHeldBytes/2 || g.held[len(g.held)-1].psn != maxHeldAhead {
		t.Errorf("%d packets are held", len(g.held))
	}
	if g.drop(&n); n.heldBytes.Load() != 0 {
		t.Errorf("%d bytes are still counted", n.heldBytes.Load())
	}
}
