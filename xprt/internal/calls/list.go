package calls

// A List has calls in order. The zero value is empty.
type List[T any] struct{ head, tail *Entry[T] }

// Empty reports whether the list has no call.
func (l *List[T]) Empty() bool { return l.head == nil }

// Front returns the first call, or nil.
func (l *List[T]) Front() *T { return l.head.call() }

// Back returns the last call, or nil.
func (l *List[T]) Back() *T { return l.tail.call() }

// Next returns the call after e in its list, or nil.
func (e *Entry[T]) Next() *T { return e.next.call() }

// PushBack adds a call at the end.
func (l *List[T]) PushBack(e *Entry[T]) {
	l.join(l.tail, e)
	l.tail, e.next = e, nil
}

// PushFront adds a call at the start.
func (l *List[T]) PushFront(e *Entry[T]) {
	l.join(e, l.head)
	l.head, e.prev = e, nil
}

// Remove takes out a call that is in the list.
func (l *List[T]) Remove(e *Entry[T]) {
	l.join(e.prev, e.next)
	e.prev, e.next = nil, nil
}

// MoveFrom appends the calls of other, and leaves it empty.
func (l *List[T]) MoveFrom(other *List[T]) {
	if other.head != nil {
		l.join(l.tail, other.head)
		l.tail, *other = other.tail, List[T]{}
	}
}

// join makes b follow a. A nil stands for an end of the list.
func (l *List[T]) join(a, b *Entry[T]) {
	if a == nil {
		l.head = b
	} else {
		a.next = b
	}
	if b == nil {
		l.tail = a
	} else {
		b.prev = a
	}
}
