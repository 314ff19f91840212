package nfs

import (
	"context"
	"strings"
	"sync"
	"time"
)

const (
	// maxGuesses bounds the directories that a mount remembers, to a few MiB.
	maxGuesses = 16384

	// maxLookups is how many LOOKUPs one walk has in flight.
	maxLookups = 16
)

// walk has a LOOKUP for each name, which needs the handle of the name before. So it
// guesses those handles from earlier walks, and sends all the LOOKUPs at once. Each
// answer then checks the guess on which the next one rests.
func (c *v3) walk(ctx context.Context, dir handle, names []string) (step, error) {
	type lookup struct {
		step
		err error
	}
	trusted := 0
	lookups := append(make([]lookup, 0, min(len(names), maxLookups)), lookup{step: step{dir: dir}})
	for i := 0; i < len(names)-1 && len(lookups) < maxLookups; i++ {
		g, ok := c.guesses.find(lookups[len(lookups)-1].dir, names[i])
		if !ok {
			break
		}
		if len(lookups) == 1 && c.TrustNames > 0 && time.Since(g.checked) < c.TrustNames {
			trusted++
			lookups[0].dir = g.handle
			continue
		}
		lookups = append(lookups, lookup{step: step{dir: g.handle}})
	}

	look := func(i int) {
		l := &lookups[i]
		l.handle, l.info, l.err = c.lookup(ctx, l.dir, names[trusted+i])
	}
	var others sync.WaitGroup
	for i := range len(lookups) - 1 {
		others.Go(func() { look(i) })
	}
	look(len(lookups) - 1)
	others.Wait()

	for i := 0; ; i++ {
		l, name := lookups[i], names[trusted+i]
		if l.found = trusted + i; l.err != nil {
			c.guesses.forget(l.dir, name)
			return l.step, l.err
		}
		l.found++
		if !l.info.IsDir() {
			c.guesses.forget(l.dir, name)
			return l.step, nil
		}
		c.guesses.remember(l.dir, name, l.handle)
		if i == len(lookups)-1 || lookups[i+1].dir != l.handle {
			return l.step, nil
		}
	}
}

// guesses remembers the handles of directories by their names.
type guesses struct {
	mu    sync.Mutex
	known map[guessKey]*guess
}

type guessKey struct {
	dir  handle
	name string
}

type guess struct {
	handle  handle
	checked time.Time
}

func (g *guesses) find(dir handle, name string) (guess, bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if known := g.known[guessKey{dir, name}]; known != nil {
		return *known, true
	}
	return guess{}, false
}

func (g *guesses) remember(dir handle, name string, h handle) {
	g.mu.Lock()
	defer g.mu.Unlock()
	known := g.known[guessKey{dir, name}]
	if known == nil {
		if g.known == nil || len(g.known) == maxGuesses {
			g.known = map[guessKey]*guess{}
		}
		known = new(guess)
		g.known[guessKey{dir, strings.Clone(name)}] = known // The name is a part of a long path.
	}
	*known = guess{h, time.Now()}
}

func (g *guesses) forget(dir handle, name string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.known, guessKey{dir, name})
}

func (g *guesses) clear() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.known = nil
}
