package oncrpc

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"math"
	"net/netip"
	"reflect"
	"runtime/metrics"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

type colour int32

func (colour) XDRValues() []int32 { return []int32{5, -1, 0, 2} }

type shortName string

func (shortName) XDRMax() uint32 { return 3 }

// A tagged encodes itself, as a tag of two bytes and a value that may be another.
type tagged struct {
	tag   [2]byte
	data  Payload
	inner *tagged
}

func (v *tagged) MarshalXDR(e *Encoder) error {
	_, _ = e.Write([]byte{0, 0, v.tag[0], v.tag[1]}) // it never fails
	if v.tag[0] == 1 {
		return e.Encode(v.inner)
	}
	return e.Encode(v.data)
}

func (v *tagged) UnmarshalXDR(d *Decoder) error {
	var head [4]byte
	if _, err := io.ReadFull(d, head[:]); err != nil {
		return err
	}
	v.tag = [2]byte(head[2:])
	if v.tag[0] == 1 {
		return d.Decode(&v.inner)
	}
	return d.Decode(&v.data)
}

type (
	strict struct {
		Colour colour   `xdr:"union,nodefault"`
		Both   uint64   `xdr:"unioncase=-1,unioncase=5"`
		_      struct{} `xdr:"unioncase=0"`
	}
	lenient struct {
		Status uint32   `xdr:"union"`
		OK     Payload  `xdr:"unioncase=0,max=8"`
		_      struct{} `xdr:"unioncase=1"`
		Reason string   `xdr:"unioncase=default,max=4"`
	}
	constructs struct {
		Strict  strict
		Lenient []lenient   `xdr:"max=3"`
		Names   []shortName `xdr:"max=2"`
		Maybe   *[]byte     `xdr:"optional,max=1"`
		Own     []tagged
		Kids    []constructs `xdr:"max=1"`
	}
)

var (
	construct = constructs{
		Strict:  strict{Colour: -1, Both: 7},
		Lenient: []lenient{{OK: Payload{1}}, {Status: 1}, {Status: 70, Reason: "old"}},
		Names:   []shortName{"abc"},
		Maybe:   &[]byte{2},
		Own:     []tagged{{tag: [2]byte{1, 9}, inner: &tagged{data: Payload{3}}}},
		Kids:    []constructs{{}},
	}
	constructWords = []uint32{
		math.MaxUint32, 0, 7,
		3, 0, 1, 1 << 24, 1, 70, 3, 0x6f6c6400,
		1, 3, 0x61626300,
		1, 1, 2 << 24,
		1, 0x109, 0, 1, 3 << 24,
		1, 0, 0, 0, 0, 0, 0,
	}
)

func TestConstructs(t *testing.T) {
	want := words(constructWords...)
	if got := marshal(t, construct); !bytes.Equal(got, want) {
		t.Errorf("encoded as\n%x, want\n%x", got, want)
	}
	var got constructs
	n, err := Unmarshal(append(want, "more"...), &got)
	if err != nil || n != len(want) || !reflect.DeepEqual(got, construct) {
		t.Errorf("%d of %d bytes gave %+v: %v", n, len(want), got, err)
	}
}

// Each rule is broken once in a value, and once in a message.
func TestBrokenRulesAreNamed(t *testing.T) {
	for want, tc := range map[string]struct {
		spoil func(*constructs)
		word  int
		value uint32
	}{
		".Strict.Colour: 3 is not a value of the enum":          {func(c *constructs) { c.Strict.Colour = 3 }, 0, 3},
		".Strict.Colour: the union has no case 2":               {func(c *constructs) { c.Strict.Colour = 2 }, 0, 2},
		".Lenient: a length of 4 is over the bound of 3":        {func(c *constructs) { c.Lenient = make([]lenient, 4) }, 3, 4},
		".Lenient[0].OK: a length of 9 is over the bound of 8":  {func(c *constructs) { c.Lenient[0].OK = make(Payload, 9) }, 5, 9},
		".Lenient[2].Reason: a length of 5 is over the bound":   {func(c *constructs) { c.Lenient[2].Reason = "older" }, 9, 5},
		".Names[0]: a length of 4 is over the bound of 3":       {func(c *constructs) { c.Names = []shortName{"abcd"} }, 12, 4},
		".Maybe: a length of 2 is over the bound of 1":          {func(c *constructs) { c.Maybe = &[]byte{1, 2} }, 15, 2},
		".Kids[0].Strict.Colour: 1 is not a value of the enum ": {func(c *constructs) { c.Kids = []constructs{{Strict: strict{Colour: 1}}} }, 23, 1},
	} {
		value, msg := construct, slices.Clone(constructWords)
		value.Lenient = slices.Clone(value.Lenient)
		tc.spoil(&value)
		msg[tc.word] = tc.value
		_, encodeErr := Marshal(&value)
		for _, err := range []error{encodeErr, unmarshal(words(msg...), &value)} {
			if err == nil || !strings.Contains(err.Error(), "oncrpc.constructs"+want) {
				t.Errorf("got %v, want %q", err, want)
			}
		}
		if !reflect.DeepEqual(value, constructs{}) {
			t.Errorf("%s: %+v is left", want, value)
		}
	}
}

type oddBytes struct{}

func (oddBytes) MarshalXDR(e *Encoder) error {
	_, err := e.Write([]byte{1})
	return err
}

func TestWhatCannotBeSentExactly(t *testing.T) {
	type stamp time.Time
	endless := &tagged{tag: [2]byte{1}}
	endless.inner = endless
	refused := map[string]any{
		"has seconds":                 time.Unix(0, 0).In(time.FixedZone("", 61)),
		"year outside of range":       time.Date(10000, 1, 1, 0, 0, 0, 0, time.UTC),
		"stamp has no exported field": stamp{},
		"not whole words":             oddBytes{},
		"nests more than":             endless,
		"give the field a name": struct {
			tagged
			More uint32
		}{},
		"embeds oncrpc.Marshaler": struct {
			Marshaler
			More uint32
		}{},
		"a bound does not apply": struct {
			N uint32 `xdr:"max=1"`
		}{},
		`"max=-1" does not`: struct {
			S string `xdr:"max=-1"`
		}{},
		`"nodefault" does not`: struct {
			N uint32 `xdr:"nodefault"`
		}{},
		"N can never be -1": struct {
			N   uint32 `xdr:"union"`
			Arm bool   `xdr:"unioncase=-1"`
		}{},
		"C can never be 1": struct {
			C   colour `xdr:"union"`
			Arm bool   `xdr:"unioncase=1"`
		}{},
		"N is tagged nodefault": struct {
			N   uint32 `xdr:"union,nodefault"`
			Arm bool   `xdr:"unioncase=default"`
		}{},
	}
	if strconv.IntSize == 64 {
		refused[".Size: 4294967296 does not fit"] = struct{ Size uint }{math.MaxUint>>32 + 1}
		refused["[1]: 2147483648 does not fit"] = []int{0, math.MaxInt>>32 + 1}
		refused[".Low: -9223372036854775808 does not fit"] = struct{ Low int }{math.MinInt}
	}
	for want, v := range refused {
		if _, err := Marshal(v); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%T: got %v, want %q", v, err, want)
		}
	}
	for want, into := range map[string]any{
		"256 is not a value of uint8": new(uint8),
		"256 is not a value of int8":  new(int8),
		"256 is not a value of bool":  new(bool),
		"cannot be received":          new(oddBytes),
	} {
		if err := unmarshal(words(256), into); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%T: got %v, want %q", into, err, want)
		}
	}
	if err := unmarshal(bytes.Repeat(words(0x100), 1000), new(tagged)); !errors.Is(err, errDepth) {
		t.Errorf("hooks within hooks: %v", err)
	}
}

// The methods of a buffer do not make a struct generated code.
func TestStreamMethodsAreNoHook(t *testing.T) {
	v := struct {
		N uint32
		bytes.Buffer
	}{N: 7}
	v.WriteString("text")
	if got, err := Marshal(&v); err == nil || !strings.Contains(err.Error(), "bytes.Buffer has no exported field") {
		t.Errorf("%x, %v", got, err)
	}
}

func TestBoundsGiveTheRoom(t *testing.T) {
	type listing struct {
		Names []shortName `xdr:"max=100"`
		Data  Payload     `xdr:"max=1048576"`
	}
	type vast struct {
		Lists []listing `xdr:"max=100"`
	}
	c, sink := NewClient(canned{}, program, 1, nil), [][]byte{nil}
	for _, tc := range []struct {
		result any
		sinks  [][]byte
		want   int64
	}{
		{new(listing), sink, 4 + 800 + 4},
		{new(listing), nil, 4 + 800 + 4 + 1<<20},
		{new(lenient), nil, 4 + 4 + 8}, // its longest arm
		{new(lenient), sink, 4 + 4 + 4},
		{new(vast), nil, defaultMaxResult},
		{new(constructs), nil, defaultMaxResult},
		{new(node), nil, defaultMaxResult},
		{nil, nil, 0},
	} {
		result, err := targetOf(tc.result)
		if got := c.room(&Call{Sinks: tc.sinks}, result); err != nil || got != tc.want {
			t.Errorf("%T with %d sinks has room for %d, want %d: %v", tc.result, len(tc.sinks), got, tc.want, err)
		}
	}

	var mux Mux
	Handle(&mux, proc(1), echo[listing])
	conn := connect(t, &mux, nil)
	want, got := listing{slices.Repeat([]shortName{"abc"}, 100), bytes.Repeat([]byte{7}, 1<<20)}, listing{}
	err := NewClient(conn, program, 2, nil).Do(t.Context(), &Call{Procedure: 1, Args: &want, Result: &got, Sinks: [][]byte{make([]byte, 1<<20)}})
	if s := conn.Stats(); err != nil || !reflect.DeepEqual(got, want) || s.WriteChunks != 1 || s.ReplyChunks != 0 {
		t.Errorf("%v, with %+v", err, s)
	}
}

func TestCopiedSinksAreLoggedOnce(t *testing.T) {
	type listing struct {
		Name string
		Data Payload
	}
	var mux Mux
	Handle(&mux, proc(1), echo[listing])
	var log bytes.Buffer
	conn := connect(t, &mux, &xprt.Config{Telemetry: xprt.Telemetry{Logger: slog.New(slog.NewTextHandler(&log, nil))}})
	for _, tc := range []struct{ sink, maxResult int }{{1 << 20, 100}, {5001, 100}, {1 << 20, 0}, {1 << 20, 0}, {100_001, 100}, {100_002, 100}} {
		call := Call{Procedure: 1, Args: listing{}, Result: new(listing), Sinks: [][]byte{make([]byte, tc.sink)}, MaxResult: tc.maxResult}
		if err := NewClient(conn, program, 2, nil).Do(t.Context(), &call); err != nil {
			t.Fatal(err)
		}
	}
	conn.Close()
	if text := log.String(); strings.Count(text, "filled by a copy") != 2 || !strings.Contains(text, "has 100001 bytes") || !strings.Contains(text, "may have 65968 bytes") || !strings.Contains(text, "MaxResult") {
		t.Error(text)
	}
}

func TestHookPlacesItsPayload(t *testing.T) {
	var mux Mux
	Handle(&mux, proc(1), echo[tagged])
	conn := connect(t, &mux, nil)
	want, got, sink := tagged{data: bytes.Repeat([]byte{7}, 100_001)}, tagged{}, make([]byte, 1<<20)
	err := NewClient(conn, program, 2, nil).Do(t.Context(), &Call{Procedure: 1, Args: want, Result: &got, Sinks: [][]byte{sink}, MaxResult: 8})
	if s := conn.Stats(); err != nil || !bytes.Equal(got.data, want.data) || &got.data[0] != &sink[0] || s.ReadChunks != 1 || s.WriteChunks != 1 {
		t.Errorf("%v, with %+v", err, s)
	}
}

func TestRawHandlerReadsOneStream(t *testing.T) {
	raw := &xprt.Request{Msg: []byte("xid.typeAAAABBBB"), Payloads: []xprt.Payload{{Position: 12, Data: []byte("12345")}, {Position: 12}, {Position: 16, Data: []byte("6789")}}}
	const want = "xid.typeAAAA12345\x00\x00\x00BBBB6789"
	args := (&Request{Raw: raw, ArgsOffset: 8}).Args()
	if err := errors.Join(iotest.TestReader(raw.Reader(), []byte(want)), iotest.TestReader(args, []byte(want[8:]))); err != nil {
		t.Error(err)
	}
}

// The types of an NFSv3 READ (RFC 1813, section 3.3.6).
type (
	readArgs struct {
		File   []byte `xdr:"max=64"`
		Offset uint64
		Count  uint32
	}
	readResult struct {
		Status uint32 `xdr:"union"`
		OK     struct {
			Attr  *[21]uint32 `xdr:"optional"`
			Count uint32
			EOF   bool
			Data  Payload
		} `xdr:"unioncase=0"`
		Failed struct {
			Attr *[21]uint32 `xdr:"optional"`
		} `xdr:"unioncase=default"`
	}
)

func TestTypedReadAllocations(t *testing.T) {
	var mux Mux
	data, attr := make([]byte, 32<<10), new([21]uint32)
	Handle(&mux, proc(6), func(_ context.Context, _ *Request, args *readArgs, result *readResult) error {
		result.OK.Attr, result.OK.Count, result.OK.Data = attr, args.Count, data[:args.Count]
		return nil
	})
	c := NewClient(connect(t, &mux, nil), program, 2, &Config{Cred: &AuthSys{Machine: "host"}})
	var result readResult
	file, sinks := make([]byte, 32), [][]byte{make([]byte, len(data))}
	allocs := testing.AllocsPerRun(200, func() {
		err := c.Do(context.Background(), &Call{Procedure: 6, Args: readArgs{File: file, Count: uint32(len(data))}, Result: &result, Sinks: sinks})
		if err != nil || len(result.OK.Data) != len(data) {
			t.Fatal(err)
		}
	})
	// They are the boxed argument, the handler's values, the file handle and the attributes.
	if allocs > 4 && !race.Enabled {
		t.Errorf("%v allocations over both ends", allocs)
	}
}

// allocated returns about how many bytes the process has allocated. Unlike
// runtime.ReadMemStats it does not stop the world, which would slow fuzzing.
func allocated() uint64 {
	sample := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}

// FuzzConstructs decodes a call, which may have a Read chunk, within the
// decoder's limit on memory. What decodes must encode, and then decode the same.
func FuzzConstructs(f *testing.F) {
	f.Add(words(constructWords...), uint8(0), []byte(nil))
	f.Add(words(slices.Delete(slices.Clone(constructWords), 6, 7)...), uint8(6), []byte{1})
	f.Add(slices.Concat(words(constructWords...), marshal(f, sample)), uint8(0), []byte(nil))
	f.Fuzz(func(t *testing.T, msg []byte, position uint8, chunk []byte) {
		raw := &xprt.Request{Msg: msg}
		if position > 0 && 4*int(position) <= len(msg) {
			raw.Payloads = []xprt.Payload{{Position: 4 * int(position), Data: chunk}}
		}
		type both struct {
			New constructs
			Old everything
		}
		for _, pair := range [][2]any{{new(constructs), new(constructs)}, {new(both), new(both)}} {
			got, again := pair[0], pair[1]
			before := allocated()
			err := (&Request{Raw: raw}).Decode(got)
			if used, size := allocated()-before, uint64(len(msg)+len(chunk)); used > 2*(2*freeMemory+memoryPerByte*size) {
				t.Fatalf("%d bytes bought %d", size, used)
			}
			if err != nil {
				continue
			}
			encoded := marshal(t, got)
			if n, err := Unmarshal(encoded, again); err != nil || n != len(encoded) || n > len(msg)+rpcmsg.Padded(len(chunk)) || !reflect.DeepEqual(got, again) {
				t.Fatalf("%+v became %+v: %v", got, again, err)
			}
		}
	})
}

func TestHiddenDataIsRefused(t *testing.T) {
	type header struct{ ID uint32 }
	type embedding struct {
		header
		N uint32
	}
	type withNote struct {
		N    uint32
		note string
	}
	for want, value := range map[string]any{
		"netip.Addr has no exported field": struct{ Host netip.Addr }{netip.IPv6Loopback()},
		"give the field an exported name":  embedding{header{1}, 2},
	} {
		if got, err := Marshal(value); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%T: %x, %v", value, got, err)
		}
	}
	if got, err := Marshal(withNote{7, "not sent"}); err != nil || string(got) != "\x00\x00\x00\x07" {
		t.Errorf("beside an unexported field: %x, %v", got, err)
	}
}
