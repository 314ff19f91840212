package oncrpc

import (
	"fmt"
	"io"
	"reflect"
	"runtime"
	"strings"
	"sync"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
)

// Code from buildbarn/go-xdr writes a value to an io.Writer and reads it from
// an io.Reader, and does not say which bytes are an opaque. On the way out,
// reflection lists the value's opaques, and each is known by its address when it
// is written. On the way in, the code reads the whole message as one stream, and
// so copies every opaque.

// RegisterUnion gives the function that reads a union of
// github.com/buildbarn/go-xdr, which is an interface and so has no method for
// that. Call it before the union is received as an argument or a result, as in
// an init function:
//
//	oncrpc.RegisterUnion(nfsv3.ReadRead3res)
//
// Structs, and the unions within them, need nothing.
func RegisterUnion[Union io.WriterTo](read func(io.Reader) (Union, int64, error)) {
	unionReaders.Store(reflect.TypeFor[Union](), unionReader(func(r io.Reader, target any) (err error) {
		*target.(*Union), _, err = read(r)
		return err
	}))
	codecs.Clear()
}

// A unionReader reads into the union that target points to.
type unionReader func(r io.Reader, target any) error

var unionReaders sync.Map // reflect.Type to unionReader

// isBuildbarn reports whether t is generated, and needs its own methods. WriteTo
// and ReadFrom alone are no proof, and a generated type that has no more than
// those and holds no union is of a fixed size, which reflection gets right.
func isBuildbarn(t reflect.Type) bool {
	switch {
	case t.Kind() == reflect.Interface: // a union has WriteTo, a marker and its discriminant
		return t.Implements(reflect.TypeFor[io.WriterTo]()) && t.NumMethod() >= 3
	case t.Kind() != reflect.Struct || !has[io.WriterTo](t):
		return false
	case has[interface{ GetEncodedSizeBytes() int }](t):
		return true
	case has[io.ReaderFrom](t):
		return contains(t, reflect.Interface) && !contains(t, reflect.Pointer) && !contains(t, reflect.Slice)
	}
	return strings.Contains(t.Name(), "_") // an arm, which is named Union_CASE
}

func (pl *planner) buildbarn(p *plan) {
	p.kind, pl.hasBuildbarn = buildbarn, true
	switch read, registered := unionReaders.Load(p.typ); {
	case registered:
		p.readUnion = read.(unionReader)
	case p.typ.Kind() == reflect.Interface:
		pl.noDecode = fmt.Errorf("to receive the union %v, call oncrpc.RegisterUnion(Read%s) first", p.typ, p.typ.Name())
	case !has[io.ReaderFrom](p.typ):
		pl.noDecode = fmt.Errorf("%v is one arm of a union, and cannot be received; use the union", p.typ)
	}
}

// writeBuildbarn runs the WriteTo of the value that p points to. It calls
// onOpaque in place of writing the bytes and the padding of each opaque<>.
func writeBuildbarn(p reflect.Value, w io.Writer, onOpaque func(field reflect.Value) error) (err error) {
	if p.Elem().Kind() == reflect.Interface {
		p = p.Elem().Elem()
		if !p.IsValid() {
			return errNil
		}
		if p.Kind() != reflect.Pointer || !isBuildbarn(p.Type().Elem()) {
			return fmt.Errorf("XDR has no form for %v", p.Type())
		}
	}
	splitter := &opaqueSplitter{w: w, onOpaque: onOpaque}
	if err := splitter.collect(p, 0); err != nil {
		return err
	}
	defer recovered(&err)
	if _, err = p.Interface().(io.WriterTo).WriteTo(splitter); err == nil && len(splitter.items) > 0 {
		return fmt.Errorf("the WriteTo of %v left a field out", p.Type())
	}
	return err
}

// An opaqueSplitter passes on what generated code writes, except its opaques.
type opaqueSplitter struct {
	w        io.Writer
	onOpaque func(field reflect.Value) error
	skip     int // bytes of padding to drop

	// items has the opaques still to be written, and among them all else that is
	// written as no bytes, since that cannot be told from an empty opaque.
	items []reflect.Value
}

// collect adds the items of v, in the order of its encoding.
func (s *opaqueSplitter) collect(v reflect.Value, depth int) error {
	if depth > maxGeneratedDepth {
		return errGeneratedDepth
	}
	switch k := v.Kind(); k {
	case reflect.Interface, reflect.Pointer:
		if v.IsNil() && k == reflect.Interface {
			return errNil
		}
		return s.collect(v.Elem(), depth+1)
	case reflect.Struct:
		for i := range v.NumField() {
			if err := s.collect(v.Field(i), depth); err != nil {
				return within("."+v.Type().Field(i).Name, err)
			}
		}
	case reflect.String, reflect.Slice, reflect.Array:
		if k == reflect.String || v.Type().Elem().Kind() == reflect.Uint8 {
			if k == reflect.Slice || v.Len() == 0 {
				s.items = append(s.items, v)
			}
			return nil
		}
		for i := range v.Len() {
			if err := s.collect(v.Index(i), depth+1); err != nil {
				return atIndex(i, err)
			}
		}
	}
	return nil
}

func (s *opaqueSplitter) Write(p []byte) (int, error) {
	if s.skip > 0 {
		n := min(s.skip, len(p))
		s.skip -= n
		_, err := s.w.Write(p[n:])
		return len(p), err
	}
	if len(s.items) == 0 || len(p) != s.items[0].Len() || len(p) > 0 && &p[0] != &s.items[0].Bytes()[0] {
		return s.w.Write(p)
	}
	item := s.items[0]
	s.items, s.skip = s.items[1:], rpcmsg.Pad(len(p))
	if item.Kind() != reflect.Slice {
		return 0, nil
	}
	return len(p), s.onOpaque(item)
}

func (e *Encoder) buildbarn(p reflect.Value) error {
	return writeBuildbarn(p, e, func(field reflect.Value) error {
		e.bulk(field.Bytes())
		return nil
	})
}

// A limitedReader holds generated code, which has no limits of its own, to the
// decoder's. The code reads into what it has allocated, and its depth is that
// of the stack.
type limitedReader struct {
	d     *Decoder
	reads int
}

func (r *limitedReader) Read(p []byte) (n int, err error) {
	if err := r.d.spend(int64(cap(p)), 1); err != nil {
		return 0, err
	}
	r.reads++
	if r.reads%1024 == 0 && runtime.Callers(maxGeneratedDepth, make([]uintptr, 1)) > 0 {
		return 0, errGeneratedDepth
	}
	n, err = r.d.Read(p)
	if err == io.EOF {
		err = errShort
	}
	return n, err
}

// buildbarn decodes into what p points to.
func (d *Decoder) buildbarn(plan *plan, p reflect.Value) (err error) {
	defer recovered(&err)
	r := &limitedReader{d: d}
	if plan.readUnion != nil {
		err = plan.readUnion(r, p.Interface())
	} else {
		_, err = p.Interface().(io.ReaderFrom).ReadFrom(r)
	}
	if err != nil || !d.hasSink() {
		return err
	}
	return writeBuildbarn(p, io.Discard, d.moveToSink) // Writing the value visits its opaques in order.
}

// moveToSink moves an opaque that came in the message to the next sink, if one is left.
func (d *Decoder) moveToSink(field reflect.Value) error {
	if !d.hasSink() {
		return nil
	}
	sink := d.reply.Placed[d.sink]
	d.sink++
	switch {
	case len(sink) > 0:
		return errSinkUsed
	case field.Len() > cap(sink):
		return fmt.Errorf("a payload of %d bytes for a sink of %d", field.Len(), cap(sink))
	}
	field.SetBytes(append(sink, field.Bytes()...))
	return nil
}
