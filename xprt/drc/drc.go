// Package drc is a duplicate-request cache for any [xprt.Handler].
//
// A client that loses its connection sends its unanswered calls again, with
// the same XIDs, and some of them have already run. A second REMOVE fails where
// the first worked, and a second WRITE can undo a later one. The cache answers
// such a duplicate with the first call's reply.
//
// It lives in memory and is bounded, so it makes a second run rare, not
// impossible: one follows a restart, or comes when the reply has been evicted.
package drc

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/internal/linger"
	"github.com/xprtrdma/xprtrdma/xprt/internal/serve"
)

// Config holds a cache's settings. A zero or negative field means its default.
type Config struct {
	// Filter reports whether a call is one that must not run twice. The others
	// pass straight through. For NFS, use nfsbind.NonIdempotent. The default
	// takes every procedure but NULL.
	Filter func(*xprt.Request) bool

	// MaxBytes bounds the memory of the replies that are kept, at about 300
	// bytes more than each one's length. The oldest go first. The default is 32 MiB.
	MaxBytes int

	// MaxReply is the longest reply to keep, payloads included. The duplicate of
	// a call with a longer one runs again. The default is 8 KiB.
	MaxReply int

	// MaxAge is how long a reply is kept. It should cover a client's timeout and
	// its time to reconnect. The default is 5 minutes.
	MaxAge time.Duration

	// Linger is how long a call's context lasts after its connection has ended,
	// so that the call can finish and its duplicate get the reply. A call that
	// holds much memory is cancelled sooner if its server needs that for clients
	// that are still connected. The default is 2 minutes.
	Linger time.Duration

	// Lingers, if set, reports whether Linger applies to a call. One for which it does
	// not keeps its connection's context, and once the cache is full allocates nothing.
	Lingers func(*xprt.Request) bool

	// MeterProvider, if set, gets the [Stats] as metrics. The provider refers to
	// the cache, which is therefore not garbage collected before the provider is.
	MeterProvider metric.MeterProvider
}

// Stats are a cache's counters, and its size at the time.
type Stats struct {
	Hits    uint64 // duplicates that got the first call's reply
	Misses  uint64 // calls that the filter took and the handler ran
	Entries int    // replies kept, and calls still running
	Bytes   int
}

// A Cache is a handler that runs another once for each call, however often it
// is sent. A duplicate of a call that is still running waits for its reply.
// If the handler is a gateway of package stream, that hears of the duplicate, and
// passes it on in case its server has dropped the first.
//
// Calls are the same if they agree in the client's address (its port changes
// when it reconnects), the XID, the procedure, the credential and every
// byte of the arguments. A reply of SYSTEM_ERR is not kept. Calls
// with RPCSEC_GSS pass through, because each transmission needs its own verifier.
//
// One Cache may serve several servers at once. It has no goroutine, and needs
// no closing.
type Cache struct {
	next xprt.Handler
	cfg  Config

	mu             sync.Mutex
	entries        map[key]*entry
	oldest, newest *entry // of those that have a reply
	stats          Stats
	spare          *entry // the last that was evicted, for the next call to use
}

// An entry is a call that is running, or its reply.
type entry struct {
	key      key
	running  *running // nil once there is a reply
	msg      []byte
	payloads []xprt.Payload
	size     int
	expires  time.Time
	newer    *entry
}

// A running is what the duplicates of a call that has no reply yet need.
type running struct {
	done    chan struct{} // is closed when the call ends; the first duplicate makes it
	repeats serve.Repeats
}

var runnings = sync.Pool{New: func() any { return new(running) }}

// entryOverhead is about what an entry and its place in the map take, and
// payloadOverhead what a payload adds.
const (
	entryOverhead   = 300
	payloadOverhead = 32
)

// New returns a cache in front of h. cfg may be nil.
func New(h xprt.Handler, cfg *Config) *Cache {
	c := &Cache{next: h, entries: make(map[key]*entry)}
	if cfg != nil {
		c.cfg = *cfg
	}
	if c.cfg.Filter == nil {
		c.cfg.Filter = func(req *xprt.Request) bool { return rpcmsg.MethodOf(req.Msg).Procedure != 0 }
	}
	c.cfg.MaxBytes = cmp.Or(max(c.cfg.MaxBytes, 0), 32<<20)
	c.cfg.MaxReply = cmp.Or(max(c.cfg.MaxReply, 0), 8<<10)
	c.cfg.MaxAge = cmp.Or(max(c.cfg.MaxAge, 0), 5*time.Minute)
	c.cfg.Linger = cmp.Or(max(c.cfg.Linger, 0), linger.Default)
	if c.cfg.MeterProvider != nil {
		if err := c.publish(c.cfg.MeterProvider); err != nil {
			otel.Handle(err)
		}
	}
	return c
}

// Stats returns the cache's counters.
func (c *Cache) Stats() Stats {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := c.stats
	s.Entries = len(c.entries)
	return s
}

// Inline implements [xprt.InlineHandler]: it reports what the handler behind
// the cache does, or false if that is not an InlineHandler.
func (c *Cache) Inline(program, version, procedure uint32) bool {
	h, ok := c.next.(xprt.InlineHandler)
	return ok && h.Inline(program, version, procedure)
}

// ServeRPC answers a duplicate from the cache, and any other call by the handler.
func (c *Cache) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	var k key
	if !c.cfg.Filter(req) || !k.set(req) {
		c.next.ServeRPC(ctx, req, resp)
		return
	}
	for {
		fresh, original := c.lookup(k, resp)
		switch {
		case fresh != nil:
			c.run(ctx, fresh, req, resp)
			return
		case original == nil:
			return
		}
		original.repeats.Raise()
		select {
		case <-original.done: // if it left no reply, this call takes its place
		case <-ctx.Done():
			resp.Msg = rpcmsg.AppendAccepted(resp.Msg[:0], k.xid, rpcmsg.SystemErr)
			return
		}
	}
}

// lookup returns a new entry for a call that is the first of its kind, or the state
// of the original if that is still running. Otherwise it puts the reply in resp.
func (c *Cache) lookup(k key, resp *xprt.Response) (fresh *entry, original *running) {
	now := time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.evict(now)
	switch e := c.entries[k]; {
	case e == nil:
		if fresh, c.spare = c.spare, nil; fresh == nil {
			fresh = new(entry)
		}
		*fresh = entry{key: k, running: runnings.Get().(*running), msg: fresh.msg[:0]}
		c.entries[k] = fresh
		c.stats.Misses++
	case e.running == nil:
		resp.Msg = append(resp.Msg[:0], e.msg...)
		resp.Payloads = appendCopies(resp.Payloads, e.payloads)
		c.stats.Hits++
	default:
		original = e.running
		if original.done == nil {
			original.done = make(chan struct{})
		}
	}
	return fresh, original
}

func appendCopies(to, payloads []xprt.Payload) []xprt.Payload {
	for _, p := range payloads {
		to = append(to, xprt.Payload{Position: p.Position, Data: slices.Clone(p.Data)})
	}
	return to
}

func (c *Cache) evict(now time.Time) {
	for e := c.oldest; e != nil && (c.stats.Bytes > c.cfg.MaxBytes || !now.Before(e.expires)); e = c.oldest {
		delete(c.entries, e.key)
		c.stats.Bytes -= e.size
		c.oldest, e.newer = e.newer, nil
		c.spare = e
		if c.oldest == nil {
			c.newest = nil
		}
	}
}

// run runs the handler for a new entry, and keeps the reply.
func (c *Cache) run(ctx context.Context, e *entry, req *xprt.Request, resp *xprt.Response) {
	defer c.finish(e) // after a panic too

	req.Origin.Repeats = &e.running.repeats
	if c.cfg.Lingers == nil || c.cfg.Lingers(req) {
		var cancel func()
		ctx, cancel = linger.Context(ctx, req, c.cfg.Linger)
		defer cancel()
	}
	c.next.ServeRPC(ctx, req, resp)

	var h rpcmsg.Reply
	if _, err := h.Parse(resp.Msg); err != nil || h.XID != e.key.xid || !h.Denied && h.Stat == rpcmsg.SystemErr {
		return
	}
	size := int64(len(resp.Msg))
	for _, p := range resp.Payloads {
		size += int64(len(p.Data))
	}
	if size > int64(c.cfg.MaxReply) {
		return
	}
	if cap(e.msg) > 2*len(resp.Msg) { // An earlier reply's buffer would take more than is counted.
		e.msg = nil
	}
	e.msg, e.payloads = append(e.msg, resp.Msg...), appendCopies(nil, resp.Payloads)
	e.size = int(size) + entryOverhead + payloadOverhead*len(resp.Payloads)
}

// finish makes a running entry one that has a reply, or removes it if it has none.
func (c *Cache) finish(e *entry) {
	now := time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	if e.running.done != nil {
		close(e.running.done)
	} else if !e.running.repeats.Watched() {
		runnings.Put(e.running) // No duplicate and no gateway has seen it.
	}
	e.running = nil
	if len(e.msg) == 0 {
		delete(c.entries, e.key)
		return
	}
	e.expires = now.Add(c.cfg.MaxAge)
	if c.newest == nil {
		c.oldest = e
	} else {
		c.newest.newer = e
	}
	c.newest = e
	c.stats.Bytes += e.size
	c.evict(now)
}
