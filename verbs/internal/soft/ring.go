package soft

// A ring is a queue whose elements are numbered from the first ever pushed. It
// grows on demand, so a deep queue that is little used costs little.
type ring[T any] struct {
	slots      []T // the length is a power of two
	head, tail uint64
}

func (r *ring[T]) len() int { return int(r.tail - r.head) }

func (r *ring[T]) at(seq uint64) *T { return &r.slots[seq&uint64(len(r.slots)-1)] }

// push returns the new last slot, holding whatever was last there.
func (r *ring[T]) push() *T {
	if r.len() == len(r.slots) {
		r.grow()
	}
	r.tail++
	return r.at(r.tail - 1)
}

func (r *ring[T]) grow() {
	old := *r
	r.slots = make([]T, max(8, 2*len(old.slots)))
	for seq := r.head; seq != r.tail; seq++ {
		*r.at(seq) = *old.at(seq)
	}
}
