package policy

import "time"

// A RoundTrip is a client's estimate of the time from a call's sending to its reply.
// It keeps calls succeeding when there are more than the server can take.
//
// If waiting calls were simply sent in order, each would go out just as its deadline
// came, and the server would work only for callers who had left. So a call with little
// time left is late: it is sent only when no other call wants the credit, and then the
// newest goes first.
type RoundTrip time.Duration

// Toward returns the estimate moved an eighth of the way to a sample.
func (e RoundTrip) Toward(sample time.Duration) RoundTrip {
	if e == 0 {
		return RoundTrip(sample)
	}
	return e + (RoundTrip(sample)-e)/8
}

// Late reports whether a call with that much time left is late.
func (e RoundTrip) Late(left time.Duration) bool { return left <= 2*time.Duration(e) }

// Wasted reports whether a late call, which has waited so long, can no longer finish,
// and so would only keep a credit from a fresh one.
//
// The estimate may come from other kinds of call, or from another time. So it is not
// held against a call that has lost little of its time by waiting, nor on a connection
// that is nearly idle, where sending is what corrects the estimate.
func (e RoundTrip) Wasted(left, waited time.Duration, inFlight, credits int) bool {
	switch {
	case waited <= left/16:
		return false
	case inFlight <= credits/4:
		return false
	}
	return left < time.Duration(e)
}

// A Window limits the calls in flight beside which a connection takes a late one. It
// is for a server whose own backlog is longer than the deadlines. It is halved when
// most replies come after their callers have gone, and grows by one when none does.
type Window struct {
	size, max        int
	replies, expired int // since size was last reviewed
}

// OpenWindow returns a window that knows of no overload, and can grow to max.
func OpenWindow(max int) Window { return Window{size: max, max: max} }

// Admits reports whether a connection with that many calls may take one more, whatever
// its deadline.
func (w *Window) Admits(inFlight int) bool { return inFlight < w.size }

// Count counts a reply, which is expired if it came after its call's deadline. It
// reports whether a window's worth has come, so that it is time for Review.
func (w *Window) Count(expired bool, credits int) bool {
	if expired {
		w.expired++
	}
	w.replies++
	return w.replies >= min(w.size, credits)
}

// Review resizes the window. waiting says whether any call waits for a credit.
func (w *Window) Review(credits int, waiting bool) {
	switch {
	case 2*w.expired > w.replies && waiting:
		w.size = max(min(w.size, credits)/2, 1)
	case w.expired == 0:
		w.size = min(w.size+1, w.max)
	}
	w.replies, w.expired = 0, 0
}
