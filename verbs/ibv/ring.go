//go:build ibv && cgo && linux

package ibv

// A ring is a queue whose entries are numbered from 0 in the order of their coming.
// It takes memory for the most entries that it has held at once.
type ring[T any] struct {
	slots      []T
	head, tail uint64
}

func (r *ring[T]) len() int { return int(r.tail - r.head) }

// at returns the place of entry n, which is valid until the next push.
func (r *ring[T]) at(n uint64) *T { return &r.slots[n&uint64(len(r.slots)-1)] }

func (r *ring[T]) push(v T) { *r.add() = v }

// add returns a new last element, which is zero.
func (r *ring[T]) add() *T {
	if r.len() == len(r.slots) {
		old := *r
		r.slots = make([]T, max(2*len(old.slots), 8))
		for n := r.head; n < r.tail; n++ {
			*r.at(n) = *old.at(n)
		}
	}
	r.tail++
	return r.at(r.tail - 1)
}

func (r *ring[T]) pop() (v T) {
	v, *r.at(r.head) = *r.at(r.head), v
	r.head++
	return v
}
