package record

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"testing"
	"testing/iotest"
)

func fragment(last bool, data []byte) []byte {
	word := uint32(len(data))
	if last {
		word |= 1 << 31
	}
	return append(binary.BigEndian.AppendUint32(nil, word), data...)
}

// split is the format at its plainest, as the oracle.
func split(stream []byte, limit int) (records [][]byte, err error) {
	var rec []byte
	for begun := false; len(stream) > 0 || begun; {
		if len(stream) < 4 {
			return records, io.ErrUnexpectedEOF
		}
		n, last := int64(binary.BigEndian.Uint32(stream)&MaxFragment), stream[0] >= 0x80
		if int64(len(rec))+n > int64(limit) {
			return records, ErrTooLarge
		}
		if n > int64(len(stream)-4) {
			return records, io.ErrUnexpectedEOF
		}
		rec, stream, begun = append(rec, stream[4:4+n]...), stream[4+n:], !last
		if last {
			records, rec = append(records, rec), nil
		}
	}
	return records, io.EOF
}

func readAll(in io.Reader, limit int) (records [][]byte, err error) {
	for r := NewReader(in, limit); ; {
		rec, err := r.Next()
		if err != nil {
			return records, err
		}
		records = append(records, bytes.Clone(rec.B))
		rec.Release()
	}
}

func feedAll(stream []byte, limit, step int) (records [][]byte, err error) {
	a := Assembler{Limit: limit}
	for len(stream) > 0 {
		n, rec, err := a.Feed(stream[:min(step, len(stream))])
		if err != nil {
			return records, err
		}
		if stream = stream[n:]; rec != nil {
			records = append(records, bytes.Clone(rec.B))
			rec.Release()
		}
	}
	return records, nil
}

func FuzzRecords(f *testing.F) {
	long := bytes.Repeat([]byte("0123456"), 10000)
	f.Add([]byte{}, uint32(10), uint16(0))
	f.Add(slices.Concat(fragment(true, nil), fragment(true, []byte("abc"))), uint32(3), uint16(0))
	f.Add(slices.Concat(fragment(false, []byte("ab")), fragment(false, nil), fragment(true, []byte("c"))), uint32(3), uint16(2))
	f.Add(slices.Concat(fragment(false, []byte("ab")), fragment(true, []byte("cd"))), uint32(3), uint16(100))
	f.Add(slices.Concat(fragment(false, long), fragment(true, long), fragment(true, long)), uint32(140000), uint16(4095))
	f.Add(fragment(false, []byte("ab")), uint32(10), uint16(1))
	f.Add([]byte{0x80, 0}, uint32(10), uint16(1))
	f.Add([]byte("GET / HTTP/1.1\r\n"), uint32(1<<20), uint16(1))
	f.Fuzz(func(t *testing.T, stream []byte, maxLen uint32, step uint16) {
		limit := int(maxLen & MaxFragment)
		want, wantErr := split(stream, limit)
		for _, in := range []io.Reader{bytes.NewReader(stream), iotest.DataErrReader(iotest.HalfReader(bytes.NewReader(stream)))} {
			if got, err := readAll(in, limit); !errors.Is(err, wantErr) || !slices.EqualFunc(got, want, bytes.Equal) {
				t.Fatalf("read %d records and %v; want %d and %v", len(got), err, len(want), wantErr)
			}
		}
		got, err := feedAll(stream, limit, int(step)+1)
		if errors.Is(err, ErrTooLarge) != (wantErr == ErrTooLarge) || !slices.EqualFunc(got, want, bytes.Equal) {
			t.Fatalf("assembled %d records and %v; want %d and %v", len(got), err, len(want), wantErr)
		}
	})
}

func TestWrite(t *testing.T) {
	var b bytes.Buffer
	if err := Write(&b, []byte("abcde")); err != nil || b.String() != "\x80\x00\x00\x05abcde" {
		t.Fatalf("wrote %q, %v", b.String(), err)
	}
}

func TestMemoryFollowsTheBytesThatArrive(t *testing.T) {
	a := Assembler{Limit: 1 << 30}
	mark, piece := Mark(1<<30), make([]byte, 1000)
	if _, _, err := a.Feed(mark[:]); err != nil {
		t.Fatal(err)
	}
	for arrived := 0; arrived < 1<<20; arrived += len(piece) {
		if held := cap(a.buf.B); held > 4*arrived+2*firstTrust {
			t.Fatalf("holds %d bytes when %d have arrived", held, arrived)
		}
		if _, _, err := a.Feed(piece); err != nil {
			t.Fatal(err)
		}
	}
}

func TestSecondLongRecordIsNotMoved(t *testing.T) {
	a := Assembler{Limit: 1 << 21}
	stream := fragment(true, make([]byte, 1<<20))
	if _, rec, err := a.Feed(stream); rec == nil {
		t.Fatal(err)
	}
	_, _, _ = a.Feed(stream[:5])
	first := a.buf
	if _, rec, err := a.Feed(stream[5:]); rec != first {
		t.Fatalf("the record changed buffers (%v)", err)
	}
}

func TestReaderCarriesOnAfterATimeout(t *testing.T) {
	r := NewReader(iotest.TimeoutReader(iotest.OneByteReader(bytes.NewReader(fragment(true, []byte("abc"))))), 10)
	if _, err := r.Next(); err != iotest.ErrTimeout {
		t.Fatalf("got %v, want the timeout", err)
	}
	if rec, err := r.Next(); err != nil || string(rec.B) != "abc" {
		t.Fatalf("got %v, %v", rec, err)
	}
}

func TestGet(t *testing.T) {
	for _, size := range []int{0, 1, 1024, 1025, 4096 + slack, 4097 + slack, 1<<20 + 128} {
		b := Get(size)
		if len(b.B) != size || cap(b.B) > max(2*size, 1024) {
			t.Errorf("Get(%d) has length %d and capacity %d", size, len(b.B), cap(b.B))
		}
		b.Release()
	}
}
