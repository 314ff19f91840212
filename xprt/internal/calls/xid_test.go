package calls

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
)

// crowdedXID returns one of a few XIDs that all want the same two slots.
func crowdedXID(r *rand.Rand) uint32 { return r.Uint32N(6)<<16 | r.Uint32N(2) }

func TestXIDSetAgreesWithAMap(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	var set XIDSet
	model := map[uint32]bool{}
	for range 20000 {
		switch xid := crowdedXID(r); {
		case model[xid] && r.IntN(2) == 0:
			set.Release(xid)
			delete(model, xid)
		case set.Claim(xid) == model[xid]:
			t.Fatalf("the claim of %#x went wrong, with %v in use", xid, model)
		default:
			model[xid] = true
		}
	}
	for xid := range model {
		set.Release(xid)
	}
	if set.Trim(); set.slot(0).Load() != 0 || set.slot(1).Load() != 0 || set.overflow != nil {
		t.Error("the set is not empty in the end")
	}
}

func TestXIDHasOneOwner(t *testing.T) {
	var (
		set    XIDSet
		owners [6][2]atomic.Int32
		wg     sync.WaitGroup
	)
	for seed := range uint64(8) {
		wg.Go(func() {
			r := rand.New(rand.NewPCG(seed, 0))
			for range 20000 {
				if xid := crowdedXID(r); set.Claim(xid) {
					n := &owners[xid>>16][xid&1]
					if n.Add(1) != 1 {
						t.Errorf("%#x has two owners", xid)
					}
					n.Add(-1)
					set.Release(xid)
				}
			}
		})
	}
	wg.Wait()
}

func TestXIDLanesStayApartAcrossTheWrap(t *testing.T) {
	var source XIDSource
	source.Init(3)
	for i := range source.lanes {
		source.lanes[i].count.Store(1<<32/3 - 5)
	}
	seen := map[uint32]bool{}
	for i := range uint32(30) {
		xid := source.Next()
		if seen[xid] || xid%3 != (i+1)%3 {
			t.Fatalf("XID %d is %#x", i, xid)
		}
		seen[xid] = true
	}
}
