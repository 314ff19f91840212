package oncrpc

import (
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"
)

// A field is a part of a struct, with what its tag says.
type field struct {
	*plan
	name     string
	offset   uintptr
	optional bool
	link     bool // it is the optional pointer that ends a linked list's entry

	isArm     bool
	cases     []int64 // the discriminants that select the arm
	isDefault bool

	union *union // set if it is a discriminant
}

// A union is what a discriminant knows of the arms that follow it.
type union struct {
	cases     []int64 // of all its arms
	noDefault bool    // any other value is an error
}

// A selection is the latest discriminant, as a struct is walked.
type selection struct {
	value  int64
	listed bool // some arm has it as a case
}

func (s selection) takes(f *field) bool {
	return slices.Contains(f.cases, s.value) || f.isDefault && !s.listed
}

// choose returns the selection that a discriminant makes (RFC 4506, section 4.15).
func (u *union) choose(value int64) (selection, error) {
	listed := slices.Contains(u.cases, value)
	if !listed && u.noDefault {
		return selection{}, fmt.Errorf("the union has no case %d, and no default", value)
	}
	return selection{value, listed}, nil
}

// checkVisible refuses a struct whose data would be left out in silence, because
// reflection skips unexported fields.
func checkVisible(t reflect.Type) error {
	for f := range t.Fields() {
		switch {
		case f.IsExported(), f.Name == "_", f.Type.Size() == 0:
		case !hasExported(t):
			return fmt.Errorf("%v has no exported field to send; use another type, or make it a Marshaler", t)
		case f.Anonymous && hasExported(f.Type):
			return fmt.Errorf("%v embeds %v, which is unexported and would not be sent; give the field an exported name", t, f.Type)
		}
	}
	return nil
}

// hasExported reports whether t is a struct that has an exported field, or points to one.
func hasExported(t reflect.Type) bool {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	return t.Kind() == reflect.Struct && slices.ContainsFunc(slices.Collect(t.Fields()), reflect.StructField.IsExported)
}

func (pl *planner) record(p *plan) error {
	if err := checkVisible(p.typ); err != nil {
		return err
	}
	var fields []field
	var discriminant *field // the latest
	for sf := range p.typ.Fields() {
		// A blank field is a way to list the cases whose arm is void.
		void := sf.Name == "_" && sf.Type == reflect.TypeFor[struct{}]() && discriminant != nil && strings.HasPrefix(sf.Tag.Get("xdr"), "unioncase=")
		if !sf.IsExported() && !void {
			continue
		}
		f, err := pl.field(sf, discriminant)
		if err != nil {
			return fmt.Errorf("%v.%s: %w", p.typ, sf.Name, err)
		}
		if f.union != nil {
			discriminant = &f
		}
		if n := len(fields); n == 0 || !fields[n-1].absorb(&f) {
			fields = append(fields, f)
		}
	}
	if n := len(fields); n > 0 {
		fields[n-1].link = fields[n-1].optional && fields[n-1].typ.Elem() == p.typ
	}
	p.fields, p.extent = fields, extentOf(fields)
	if len(fields) == 0 || len(fields) == 1 && fields[0].isPlain() {
		p.kind = flat
		for _, f := range fields {
			p.include(f.numbers, slot{memory: f.offset})
		}
	}
	return nil
}

// isPlain reports whether the field is only numbers, and is always sent.
func (f *field) isPlain() bool { return f.kind == flat && !f.isArm && f.union == nil }

// absorb makes f stand for the next field too, if both are plain, so that a run
// of numbers is one step.
func (f *field) absorb(next *field) bool {
	if !f.isPlain() || !next.isPlain() || f.most+next.most > maxFlat {
		return false
	}
	run := &plan{kind: flat, extent: f.plus(next.extent)}
	run.include(f.numbers, slot{})
	run.include(next.numbers, slot{next.offset - f.offset, uintptr(f.most)})
	f.plan = run
	return true
}

// extentOf adds up a struct's fields. Of a union's arms, only those of one case count.
func extentOf(fields []field) (total extent) {
	nested := slices.ContainsFunc(fields, func(f field) bool { return f.isArm && f.union != nil })
	for i, f := range fields {
		switch {
		case f.isArm && nested: // which discriminant selects it is not known beforehand
			total = total.plus(f.sent().or(extent{}))
		case !f.isArm:
			total = total.plus(f.sent())
		}
		if f.union == nil || nested {
			continue
		}
		longest := armsExtent(fields[i+1:], selection{value: math.MinInt64}).or(extent{})
		for _, value := range f.union.cases {
			longest = longest.or(armsExtent(fields[i+1:], selection{value, true}))
		}
		total = total.plus(longest)
	}
	return total
}

// armsExtent adds up the selected arms, as far as the next discriminant.
func armsExtent(fields []field, s selection) (total extent) {
	for _, f := range fields {
		if f.union != nil {
			break
		}
		if s.takes(&f) {
			total = total.plus(f.sent())
		}
	}
	return total
}

// sent is the extent of a field that is not left out.
func (f *field) sent() extent {
	if f.optional {
		return f.extent.optional()
	}
	return f.extent
}

var errTag = errors.New("optional is for a pointer; max=N for a string or a slice; union, with or without nodefault, " +
	"for a 32-bit number or a bool; and unioncase=N or unioncase=default for a field after that")

// field reads a field's tag, and plans its type. discriminant is the latest one
// before it, or nil, and learns of its cases.
func (pl *planner) field(sf reflect.StructField, discriminant *field) (f field, err error) {
	f.name, f.offset = sf.Name, sf.Offset
	if sf.Tag.Get("xdropaque") != "" {
		return f, errors.New("the xdropaque tag is not supported; use []uint32")
	}
	bound := unbounded
	for option := range strings.SplitSeq(sf.Tag.Get("xdr"), ",") {
		cause := errTag
		switch name, value, _ := strings.Cut(strings.TrimSuffix(option, "=true"), "="); {
		case name == "":
			cause = nil
		case name == "optional" && value == "" && sf.Type.Kind() == reflect.Pointer:
			f.optional, cause = true, nil
		case name == "union" && value == "" && isWord(sf.Type.Kind()):
			f.union, cause = new(union), nil
		case name == "nodefault" && value == "" && f.union != nil:
			f.union.noDefault, cause = true, nil
		case name == "unioncase" && discriminant != nil:
			cause = f.addCase(value, discriminant)
		case name == "max" && bound == unbounded:
			if n, err := strconv.ParseUint(value, 10, 32); err == nil {
				bound, cause = int(min(n, unbounded)), nil
			}
		}
		if cause != nil {
			return f, fmt.Errorf("the tag %q does not apply: %w", option, cause)
		}
	}
	f.plan, err = pl.planFor(sf.Type, bound)
	return f, err
}

func (f *field) addCase(value string, discriminant *field) error {
	u := discriminant.union
	f.isArm = true
	if value == "default" {
		f.isDefault = true
		if u.noDefault {
			return fmt.Errorf("%s is tagged nodefault", discriminant.name)
		}
		return nil
	}
	n, err := strconv.ParseInt(value, 10, 64)
	if err != nil {
		return errTag
	}
	if !discriminant.holds(n) {
		return fmt.Errorf("%s can never be %d", discriminant.name, n)
	}
	f.cases, u.cases = append(f.cases, n), append(u.cases, n)
	return nil
}
