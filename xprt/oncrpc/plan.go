package oncrpc

import (
	"fmt"
	"math"
	"reflect"
	"sync"
	"time"
)

// A type is examined by reflection once, which gives its plan. The encoder and
// the decoder then follow the plan through a value's memory, by the offsets
// that reflection reported.

type kind uint8

const (
	flat      kind = iota // numbers of which every bit pattern is legal, and nothing else
	number                // one word that needs a check: a bool, an enum, or an integer of another width
	octets                // opaque[N]
	text                  // string
	opaque                // []byte
	payload               // Payload
	timestamp             // time.Time
	array
	slice
	pointer
	record
	hook      // a Marshaler or an Unmarshaler
	buildbarn // a type from buildbarn/go-xdr's generator
	goxdr     // a type from xdrpp/goxdr's
)

// unbounded is the size of what has no limit. Sums and products stop there.
const unbounded = math.MaxInt32

// A plan is what the encoder and the decoder need to know of a type.
type plan struct {
	kind   kind
	typ    reflect.Type
	size   uintptr // in Go's memory
	length int     // of an array, or the bound of what has a length word
	elem   *plan
	fields []field

	readUnion unionReader  // of a buildbarn union
	adapter   goxdrAdapter // of a goxdr type

	integer
	numbers
	extent
}

// An extent bounds the encodings of a type.
type extent struct {
	least, most int64 // bytes, without those of Payloads
	whole       int64 // the most bytes, with those of Payloads
	payloads    int64 // the most Payloads
}

var unknownExtent = extent{most: unbounded, whole: unbounded}

func exactly(size int64) extent {
	size = min(size, unbounded)
	return extent{least: size, most: size, whole: size}
}

// plus is the extent of a followed by b.
func (a extent) plus(b extent) extent {
	return extent{min(a.least+b.least, unbounded), min(a.most+b.most, unbounded), min(a.whole+b.whole, unbounded), min(a.payloads+b.payloads, unbounded)}
}

// or is the extent of either a or b.
func (a extent) or(b extent) extent {
	return extent{min(a.least, b.least), max(a.most, b.most), max(a.whole, b.whole), max(a.payloads, b.payloads)}
}

// times is the extent of count repeats of a.
func (a extent) times(count int) extent {
	n := min(int64(count), unbounded)
	return extent{min(n*a.least, unbounded), min(n*a.most, unbounded), min(n*a.whole, unbounded), min(n*a.payloads, unbounded)}
}

// optional is the extent of a word, which a may follow.
func (a extent) optional() extent { return exactly(4).plus(a.or(extent{})) }

func padded(n int) int64 { return (min(int64(n), unbounded) + 3) &^ 3 }

// A codec is the plan of a type that is encoded or decoded as a whole, with
// what holds for all the types in it.
type codec struct {
	*plan
	noEncode, noDecode error // why it goes only one way
	hasMethods         bool  // some part is encoded by its own methods
	hasBuildbarn       bool  // some part is from buildbarn/go-xdr's generator
	hasBounds          bool  // some part has a declared bound

	// copies holds zero values of the type, into which one that was passed by
	// value is copied so that it has an address.
	copies sync.Pool
}

var (
	codecs      sync.Map // reflect.Type to *codec
	payloadType = reflect.TypeFor[Payload]()
	timeType    = reflect.TypeFor[time.Time]()
)

func codecOf(t reflect.Type) (*codec, error) {
	if c, ok := codecs.Load(t); ok {
		return c.(*codec), nil
	}
	pl := planner{codec: new(codec), seen: make(map[planKey]*plan)}
	var err error
	if pl.plan, err = pl.planFor(t, unbounded); err != nil {
		return nil, err
	}
	// Generators make a typedef of optional data an alias of a bare pointer.
	if pl.kind == pointer && (pl.elem.kind == buildbarn || pl.elem.kind == goxdr) {
		return nil, fmt.Errorf(`%v may be XDR's optional data, which Go's type does not show; put it in a struct, tagged xdr:"optional"`, t)
	}
	codecs.Store(t, pl.codec)
	return pl.codec, nil
}

// A planner makes one codec. It remembers the plans that it has begun, since a
// type may hold itself.
type planner struct {
	*codec
	seen map[planKey]*plan
}

type planKey struct {
	typ   reflect.Type
	bound int
}

// planFor returns the plan of t. bound comes from a field's tag, and passes
// through pointers and arrays to the first thing that has a length word.
func (pl *planner) planFor(t reflect.Type, bound int) (*plan, error) {
	key := planKey{t, bound}
	if p := pl.seen[key]; p != nil {
		return p, nil
	}
	p := &plan{kind: record, typ: t, size: t.Size(), extent: unknownExtent} // as it looks from inside itself
	pl.seen[key] = p
	if isWord(t.Kind()) {
		p.integer = integerOf(t)
	}

	own, err := pl.byMethods(p)
	if err == nil && !own {
		if has[Bounded](t) && t.Kind() != reflect.Struct { // a struct may only have inherited the method
			bound = min(bound, boundOf(reflect.New(t).Interface().(Bounded).XDRMax()))
		}
		err = pl.byKind(p, bound)
	}
	if err != nil || bound == unbounded {
		return p, err
	}
	pl.hasBounds = true
	switch p.kind {
	case text, opaque, payload, slice, pointer, array:
		return p, nil
	}
	return nil, fmt.Errorf("a bound does not apply to %v; it is for a string, a slice or a Payload", t)
}

// byKind fills in the plan of a type that does not encode itself.
func (pl *planner) byKind(p *plan, bound int) (err error) {
	t := p.typ
	switch k := t.Kind(); {
	case t == payloadType:
		p.kind, p.length, p.extent = payload, bound, extent{4, 4, min(4+padded(bound), unbounded), 1}
	case k == reflect.String:
		p.kind, p.length, p.extent = text, bound, exactly(padded(bound)).optional()
	case k == reflect.Slice && isByte(t.Elem()):
		p.kind, p.length, p.extent = opaque, bound, exactly(padded(bound)).optional()
	case t == timeType:
		p.kind, p.least = timestamp, 4
	case k == reflect.Array && t.Elem() == reflect.TypeFor[byte]():
		p.kind, p.length, p.extent = octets, t.Len(), exactly(padded(t.Len()))
	case k == reflect.Array && isByte(t.Elem()):
		return fmt.Errorf("%v must be an array of byte itself", t)
	case k == reflect.Array:
		return pl.array(p, bound)
	case k == reflect.Slice:
		if p.elem, err = pl.planFor(t.Elem(), unbounded); err == nil {
			p.kind, p.length, p.extent = slice, bound, p.elem.times(bound).optional()
		}
	case k == reflect.Pointer:
		if p.elem, err = pl.planFor(t.Elem(), bound); err == nil {
			p.kind, p.extent = pointer, p.elem.extent
		}
	case k == reflect.Struct:
		return pl.record(p)
	case k == reflect.Int64, k == reflect.Uint64, k == reflect.Float64:
		p.kind, p.hypers, p.extent = flat, []slot{{}}, exactly(8)
	case k == reflect.Float32, isWord(k):
		return p.word()
	default:
		return fmt.Errorf("XDR has no form for %v", t)
	}
	return err
}

func boundOf(declared uint32) int { return int(min(declared, unbounded)) }

// isByte reports whether several of t make an opaque, and not an array.
func isByte(t reflect.Type) bool { return t.Kind() == reflect.Uint8 && !has[Enum](t) && !isHook(t) }

// isWord reports whether k is a bool or an integer that XDR sends in 32 bits.
func isWord(k reflect.Kind) bool {
	return k >= reflect.Bool && k <= reflect.Uint32 && k != reflect.Int64
}

func (p *plan) word() error {
	p.kind, p.extent = number, exactly(4)
	switch {
	case p.values != nil:
		if len(p.values) == 0 {
			return fmt.Errorf("the enum %v lists no value", p.typ)
		}
	case p.size == 4:
		p.kind, p.words = flat, []slot{{}}
	}
	return nil
}

func (pl *planner) array(p *plan, bound int) (err error) {
	if p.elem, err = pl.planFor(p.typ.Elem(), bound); err != nil {
		return err
	}
	p.kind, p.length, p.extent = array, p.typ.Len(), p.elem.times(p.typ.Len())
	if p.elem.kind == flat && p.length <= maxFlat && p.most <= maxFlat {
		p.kind = flat
		for i := range uintptr(p.length) {
			p.include(p.elem.numbers, slot{i * p.elem.size, i * uintptr(p.elem.most)})
		}
	}
	return nil
}

// byMethods fills in the plan of a type that encodes itself, and reports
// whether it does.
func (pl *planner) byMethods(p *plan) (own bool, err error) {
	t := p.typ
	switch {
	case isHook(t):
		if embedded, ok := inherits(t, isHook); ok {
			return false, fmt.Errorf("%v embeds %v, whose methods would send that field alone; give the field a name", t, embedded)
		}
		p.kind = hook
		if !has[Marshaler](t) {
			pl.noEncode = fmt.Errorf("%v has UnmarshalXDR and no MarshalXDR, so it cannot be sent", t)
		}
		if !has[Unmarshaler](t) {
			pl.noDecode = fmt.Errorf("%v has MarshalXDR and no UnmarshalXDR, so it cannot be received", t)
		}
	case generatedBy(t, isBuildbarn):
		pl.buildbarn(p)
	case generatedBy(t, isGoxdr):
		if own, err := planGoxdr(p); !own {
			return false, err
		}
	default:
		return false, nil
	}
	pl.hasMethods = true
	return true, nil
}

// has reports whether a pointer to t has the methods of the interface I.
func has[I any](t reflect.Type) bool { return reflect.PointerTo(t).Implements(reflect.TypeFor[I]()) }

func isHook(t reflect.Type) bool { return has[Marshaler](t) || has[Unmarshaler](t) }

// generatedBy reports whether t has a generator's methods, and has them for
// all of itself. A struct that only inherits them is sent field by field.
func generatedBy(t reflect.Type, is func(reflect.Type) bool) bool {
	_, inherited := inherits(t, is)
	return is(t) && !inherited
}

// inherits returns an embedded field that passes the test, or that is an interface
// and so may, if t has other fields too.
func inherits(t reflect.Type, test func(reflect.Type) bool) (reflect.Type, bool) {
	if t.Kind() != reflect.Struct || t.NumField() < 2 {
		return nil, false
	}
	for f := range t.Fields() {
		if k := f.Type.Kind(); f.Anonymous && (test(f.Type) || k == reflect.Pointer && test(f.Type.Elem()) || k == reflect.Interface) {
			return f.Type, true
		}
	}
	return nil, false
}
