package calls

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type call struct{ Entry[call] }

func newCall(xid uint32) *call {
	c := new(call)
	c.XID, c.Call = xid, c
	return c
}

func TestTableAgreesWithAMap(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	var table Table[call]
	model := map[uint32]*call{}
	for range 20000 {
		xid := r.Uint32N(300) << r.Uint32N(24)
		c := model[xid]
		if table.Get(xid) != c || table.Len() != len(model) {
			t.Fatalf("the table has %d calls, and %p for %#x; want %d and %p", table.Len(), table.Get(xid), xid, len(model), c)
		}
		if c == nil {
			model[xid] = newCall(xid)
			table.Insert(&model[xid].Entry)
		} else {
			table.Delete(&c.Entry)
			delete(model, xid)
		}
	}
	for c := range table.All {
		table.Delete(&c.Entry)
		delete(model, c.XID)
	}
	if table.Len() != 0 || len(model) != 0 {
		t.Errorf("All left out %d calls", len(model))
	}
}

func TestList(t *testing.T) {
	for name, c := range map[string]struct {
		change func(l *List[call], c []*call)
		want   []uint32
	}{
		"push back":         {func(l *List[call], c []*call) { l.PushBack(&c[3].Entry) }, []uint32{0, 1, 2, 3}},
		"push front":        {func(l *List[call], c []*call) { l.PushFront(&c[3].Entry) }, []uint32{3, 0, 1, 2}},
		"remove the first":  {func(l *List[call], c []*call) { l.Remove(&c[0].Entry) }, []uint32{1, 2}},
		"remove the middle": {func(l *List[call], c []*call) { l.Remove(&c[1].Entry) }, []uint32{0, 2}},
		"remove the last":   {func(l *List[call], c []*call) { l.Remove(&c[2].Entry) }, []uint32{0, 1}},
		"move": {func(l *List[call], c []*call) {
			var other List[call]
			other.PushFront(&c[3].Entry)
			l.MoveFrom(&other)
			l.MoveFrom(&other)
		}, []uint32{0, 1, 2, 3}},
	} {
		var l List[call]
		calls := []*call{newCall(0), newCall(1), newCall(2), newCall(3)}
		for _, c := range calls[:3] {
			l.PushBack(&c.Entry)
		}
		c.change(&l, calls)
		var got []uint32
		for e := l.Front(); e != nil; e = e.Next() {
			got = append(got, e.XID)
		}
		if !slices.Equal(got, c.want) || l.Back().XID != c.want[len(c.want)-1] {
			t.Errorf("%s: got %v, ending with %d", name, got, l.Back().XID)
		}
	}
}

func TestDeadlinesAgreeWithAMap(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 4))
	var d Deadlines[call]
	calls, model := make([]*call, 40), map[*call]time.Time{}
	for i := range calls {
		calls[i] = newCall(uint32(i))
	}
	for range 20000 {
		c, when := calls[r.IntN(len(calls))], time.Unix(1, r.Int64N(1e15))
		switch r.IntN(4) {
		case 0:
			d.Clear(&c.Entry)
			delete(model, c)
		case 1:
			var first time.Time
			if len(model) > 0 {
				first = slices.MinFunc(slices.Collect(maps.Values(model)), time.Time.Compare)
			}
			got, next := d.Pop(when)
			if got != nil {
				next = model[got]
			}
			if due := len(model) > 0 && !first.After(when); due != (got != nil) || !next.Equal(first) {
				t.Fatalf("at %v, Pop gave %p for %v; the first is due at %v", when, got, next, first)
			}
			delete(model, got)
		default:
			d.Set(&c.Entry, when)
			model[c] = when
		}
	}
}

func TestContextsEndTheirOwnCalls(t *testing.T) {
	ended := make(chan *Group[call])
	contexts := Contexts[call]{Ended: func(_ context.Context, g *Group[call]) { ended <- g }}
	defer contexts.Reset()
	first, cancel := context.WithCancel(t.Context())
	left := newCall(9)
	contexts.Add(first, &left.Entry)
	for xid, ctx := range []context.Context{first, t.Context(), first, context.Background()} {
		contexts.Add(ctx, &newCall(uint32(xid)).Entry)
	}
	contexts.Remove(&left.Entry)
	cancel()
	var got []uint32
	for c := range contexts.Drain(<-ended) {
		got = append(got, c.XID)
	}
	if slices.Sort(got); !slices.Equal(got, []uint32{0, 2}) {
		t.Errorf("the context ended calls %v", got)
	}
}
