package nfsd

import "sync"

// A recent is a map that keeps at least the half of its limit that was used last.
type recent[K comparable, V any] struct {
	limit int

	mu         sync.Mutex
	young, old map[K]V
}

func (r *recent[K, V]) get(key K) (value V, found bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if value, found = r.young[key]; found {
		return value, true
	}
	if value, found = r.old[key]; found {
		r.store(key, value)
	}
	return value, found
}

func (r *recent[K, V]) put(key K, value V) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.store(key, value)
}

func (r *recent[K, V]) delete(key K) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.young, key)
	delete(r.old, key)
}

// offer is put for a value that is not worth pushing out another.
func (r *recent[K, V]) offer(key K, value V) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.old == nil || len(r.young) < r.limit/4 {
		r.store(key, value)
	}
}

func (r *recent[K, V]) store(key K, value V) {
	if r.young == nil || len(r.young) >= r.limit/2 {
		r.old, r.young = r.young, make(map[K]V)
	}
	r.young[key] = value
}
