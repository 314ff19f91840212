package calls

import (
	"container/heap"
	"time"
)

// Deadlines has the calls that are due at some time. The zero value is empty.
//
// Most calls end long before they are due, so a call only joins an unsorted list,
// which costs next to nothing. Those that are still there when the owner asks what
// is due are moved into a heap.
type Deadlines[T any] struct {
	unsorted []*Entry[T]
	sorted   dueHeap[T]
}

// Set replaces the time at which a call is due.
func (d *Deadlines[T]) Set(e *Entry[T], due time.Time) {
	d.Clear(e)
	d.unsorted = append(d.unsorted, e)
	e.due, e.dueAt = due, -len(d.unsorted)
}

// Clear makes a call due at no time.
func (d *Deadlines[T]) Clear(e *Entry[T]) {
	if e.dueAt != 0 {
		d.remove(e)
	}
}

func (d *Deadlines[T]) remove(e *Entry[T]) {
	if e.dueAt > 0 {
		heap.Remove(&d.sorted, e.dueAt-1)
		return
	}
	last := len(d.unsorted) - 1
	moved := d.unsorted[last]
	d.unsorted[-e.dueAt-1], moved.dueAt = moved, e.dueAt
	d.unsorted[last], e.dueAt = nil, 0
	d.unsorted = d.unsorted[:last]
}

// Pop takes out the call that is due first, if that is no later than now. Otherwise
// it returns nil and the time at which that call is due, which is zero if none is.
func (d *Deadlines[T]) Pop(now time.Time) (call *T, next time.Time) {
	for _, e := range d.unsorted {
		heap.Push(&d.sorted, e)
	}
	clear(d.unsorted)
	d.unsorted = d.unsorted[:0]
	if len(d.sorted) == 0 {
		return nil, time.Time{}
	}
	first := d.sorted[0]
	if first.due.After(now) {
		return nil, first.due
	}
	d.remove(first)
	return first.Call, time.Time{}
}

// A dueHeap orders calls by their due times, for package heap.
type dueHeap[T any] []*Entry[T]

func (h dueHeap[T]) Len() int           { return len(h) }
func (h dueHeap[T]) Less(i, j int) bool { return h[i].due.Before(h[j].due) }

func (h dueHeap[T]) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].dueAt, h[j].dueAt = i+1, j+1
}

func (h *dueHeap[T]) Push(x any) {
	e := x.(*Entry[T])
	*h = append(*h, e)
	e.dueAt = len(*h)
}

func (h *dueHeap[T]) Pop() any {
	last := len(*h) - 1
	e := (*h)[last]
	(*h)[last], e.dueAt = nil, 0
	*h = (*h)[:last]
	return e
}
