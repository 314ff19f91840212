package rpcrdma

import (
	"bytes"
	"testing"

	xdr "github.com/rasky/go-xdr/xdr2"
)

var absent = PrivateData{SendSize: 1024, RecvSize: 1024}

func TestPrivateDataAppend(t *testing.T) {
	for p, want := range map[PrivateData]string{
		{true, 4096, 4096}:     "\x01\x03\x03", // Linux's client
		{false, 4096, 4096}:    "\x00\x03\x03", // Linux's server
		{false, 1024, 262144}:  "\x00\x00\xff",
		{false, -1, 1 << 30}:   "\x00\x00\xff",
		{false, 2047, 1 << 11}: "\x00\x00\x01",
	} {
		if got := p.Append([]byte("x")); string(got) != "x\xf6\xab\x0e\x18\x01"+want {
			t.Errorf("%+v is encoded as %x", p, got[1:])
		}
	}
}

var privateData = map[string]PrivateData{
	"\xf6\xab\x0e\x18\x01\x01\x03\x07":                 {true, 4096, 8192},
	"\xf6\xab\x0e\x18\x01\xfe\xff\x01\x00\x00\x00":     {false, 262144, 2048},
	"\x00\x80\x00\x80\xf6\xab\x0e\x18\x01\x01\x03\x03": {true, 4096, 4096},

	"":                                 absent,
	"\x00\x00\x00\x00\x00\x00\x00\x00": absent,
	"\xf6\xab\x0e\x18\x02\x01\x03\x03": absent,
	"\xf6\xab\x0e\x18\x01\x01\x03":     absent,
}

func TestParsePrivateData(t *testing.T) {
	for wire, want := range privateData {
		if got, ok := ParsePrivateData([]byte(wire)); got != want || ok != (want != absent) {
			t.Errorf("%x: %+v, %v", wire, got, ok)
		}
	}
}

func FuzzPrivateData(f *testing.F) {
	for wire := range privateData {
		f.Add([]byte(wire))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		want, found := absent, false
		for i := 0; i < len(b) && !found; i++ {
			var x struct {
				Format uint32
				Rest   [4]byte // version, flags and the two sizes
			}
			_, err := xdr.UnmarshalLimited(bytes.NewReader(b[i:]), &x, 1)
			if found = err == nil && x.Format == 0xf6ab0e18 && x.Rest[0] == 1; found {
				want = PrivateData{x.Rest[1]%2 == 1, 1024 + int(x.Rest[2])<<10, 1024 + int(x.Rest[3])<<10}
			}
		}
		got, ok := ParsePrivateData(b)
		if again, _ := ParsePrivateData(got.Append(nil)); got != want || ok != found || again != got {
			t.Fatalf("%+v, %v, and encoded again %+v; want %+v, %v", got, ok, again, want, found)
		}
	})
}
