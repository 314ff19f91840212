// Package calls has the containers in which a client keeps its calls: by XID, in
// order, by due time and by context. They link calls through an [Entry] in each, so
// that none allocates. They have no timers, and are guarded by their owner's lock.
// The exceptions are [XIDSet] and [XIDSource], which all of a client's callers share.
package calls

import (
	"math/bits"
	"time"
)

// An Entry is the part of a call, of type T, by which the containers hold it. It can
// be in one container of each kind at a time.
type Entry[T any] struct {
	XID  uint32
	Call *T

	chain      *Entry[T] // in a Table
	prev, next *Entry[T] // in a List

	due   time.Time
	dueAt int // its place in Deadlines.sorted counted from 1, or in unsorted counted from -1, or 0

	group   *Group[T]
	groupAt int // its index there
}

// call returns nil for a nil entry.
func (e *Entry[T]) call() *T {
	if e == nil {
		return nil
	}
	return e.Call
}

// A Table finds calls by XID. A map's insert, lookup and delete would be a tenth of a
// small call's cost. The zero value is empty.
type Table[T any] struct {
	buckets []*Entry[T] // the length is a power of two
	len     int
}

// Len is the number of calls.
func (t *Table[T]) Len() int { return t.len }

func (t *Table[T]) bucket(xid uint32) **Entry[T] {
	// The product's high bits depend on all of the XID, whose sequence may be another program's.
	i, _ := bits.Mul32(xid*0x9e3779b1, uint32(len(t.buckets)))
	return &t.buckets[i]
}

// Get returns the call with that XID, or nil.
func (t *Table[T]) Get(xid uint32) *T {
	if t.len == 0 {
		return nil
	}
	for e := *t.bucket(xid); e != nil; e = e.chain {
		if e.XID == xid {
			return e.Call
		}
	}
	return nil
}

// Insert adds a call.
func (t *Table[T]) Insert(e *Entry[T]) {
	if t.len >= len(t.buckets)/2 {
		t.grow()
	}
	b := t.bucket(e.XID)
	e.chain, *b = *b, e
	t.len++
}

func (t *Table[T]) grow() {
	old := *t
	*t = Table[T]{buckets: make([]*Entry[T], max(16, 2*len(old.buckets)))}
	for e := range old.entries {
		t.Insert(e)
	}
}

// Delete removes a call that is in the table.
func (t *Table[T]) Delete(e *Entry[T]) {
	link := t.bucket(e.XID)
	for *link != e {
		link = &(*link).chain
	}
	*link, e.chain = e.chain, nil
	t.len--
}

// All yields every call. The loop's body may delete the call that it has.
func (t *Table[T]) All(yield func(*T) bool) {
	t.entries(func(e *Entry[T]) bool { return yield(e.Call) })
}

func (t *Table[T]) entries(yield func(*Entry[T]) bool) {
	for _, e := range t.buckets {
		for e != nil {
			next := e.chain
			if !yield(e) {
				return
			}
			e = next
		}
	}
}
