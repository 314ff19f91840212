package calls

import "context"

// maxIdleGroups is how many contexts stay watched while they have no calls.
const maxIdleGroups = 1024

// Contexts groups calls by their contexts, and watches each context once for all its
// calls. So a context that is shared or used again costs a call no allocation.
type Contexts[T any] struct {
	// Ended is called on a goroutine of its own when a group's context has ended.
	// It takes the owner's lock, and ranges over [Contexts.Drain].
	Ended func(ctx context.Context, g *Group[T])

	groups map[<-chan struct{}]*Group[T]
	recent *Group[T] // saves the map lookup when calls share a context
}

// A Group is the calls of one context.
type Group[T any] struct {
	done  <-chan struct{}
	stop  func() bool
	calls []*Entry[T]
}

// Add enters a call, unless its context can never end.
func (c *Contexts[T]) Add(ctx context.Context, e *Entry[T]) {
	done := ctx.Done()
	if done == nil {
		return
	}
	g := c.recent
	if g == nil || g.done != done {
		g = c.groupOf(ctx)
		c.recent = g
	}
	e.group, e.groupAt = g, len(g.calls)
	g.calls = append(g.calls, e)
}

func (c *Contexts[T]) groupOf(ctx context.Context) *Group[T] {
	if g := c.groups[ctx.Done()]; g != nil {
		return g
	}
	g := &Group[T]{done: ctx.Done()}
	g.stop = context.AfterFunc(ctx, func() { c.Ended(ctx, g) })
	if c.groups == nil {
		c.groups = make(map[<-chan struct{}]*Group[T])
	}
	c.groups[g.done] = g
	return g
}

// Remove takes a call out of its group, if it has one.
func (c *Contexts[T]) Remove(e *Entry[T]) {
	if e.group != nil {
		c.remove(e)
	}
}

func (c *Contexts[T]) remove(e *Entry[T]) {
	g := e.group
	last := len(g.calls) - 1
	g.calls[e.groupAt] = g.calls[last]
	g.calls[e.groupAt].groupAt = e.groupAt
	g.calls, e.group = g.calls[:last], nil
	if last == 0 && len(c.groups) > maxIdleGroups {
		c.drop(g)
	}
}

// Drain forgets a group, and yields its calls, each once it has been removed.
func (c *Contexts[T]) Drain(g *Group[T]) func(yield func(*T) bool) {
	return func(yield func(*T) bool) {
		c.drop(g)
		for len(g.calls) > 0 {
			e := g.calls[0]
			c.remove(e)
			if !yield(e.Call) {
				return
			}
		}
	}
}

func (c *Contexts[T]) drop(g *Group[T]) {
	g.stop()
	if c.groups[g.done] == g {
		delete(c.groups, g.done)
	}
	if c.recent == g {
		c.recent = nil
	}
}

// Reset stops watching every context. There must be no calls.
func (c *Contexts[T]) Reset() {
	for _, g := range c.groups {
		g.stop()
	}
	c.groups, c.recent = nil, nil
}
