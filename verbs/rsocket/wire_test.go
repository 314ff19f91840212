package rsocket

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"io"
	"net/netip"
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/verbs/memlink"
)

var layouts = map[string][]byte{
	"01 01 0180 00000000 0102030405060708 0a0b0c0d 00000002 1112131415161718 1a1b1c1d 00010000": hello{
		bigEndian: true, credits: 384,
		list: target{0x0102030405060708, 0x0a0b0c0d, 2}, first: target{0x1112131415161718, 0x1a1b1c1d, 65536},
	}.append(nil),
	"55555555 04 07 10 00 00000011 c0000201":                         udpHeader{true, 17, netip.MustParseAddr("192.0.2.1")}.append(nil),
	"55555555 06 00 1c 00 00000011 20010db8000000000000000000000001": udpHeader{false, 17, netip.MustParseAddr("2001:db8::1")}.append(nil),
	"04 08 1c06 c0000201":                                            appendUD(nil, netip.MustParseAddrPort("192.0.2.1:7174")),
	"06 18 1c06 00000000 20010db8000000000000000000000001":           appendUD(nil, netip.MustParseAddrPort("[2001:db8::1]:7174")),
}

func TestLayouts(t *testing.T) {
	for want, got := range layouts {
		if hex.EncodeToString(got) != strings.ReplaceAll(want, " ", "") {
			t.Errorf("got %x, want %s", got, want)
		}
	}
}

// FuzzHeaders checks that whatever parses means the same when written again.
func FuzzHeaders(f *testing.F) {
	for _, b := range layouts {
		f.Add(append(b, "payload"...))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		if h, err := parseHello(b); err == nil {
			if again, err := parseHello(h.append(nil)); err != nil || again != h {
				t.Errorf("%+v became %+v, with error %v", h, again, err)
			}
		}
		if h, payload, ok := parseUDP(b); ok {
			if again, rest, ok := parseUDP(append(h.append(nil), payload...)); !ok || again != h || !bytes.Equal(rest, payload) {
				t.Errorf("%+v became %+v", h, again)
			}
		}
		if from, payload, ok := parseUD(b); ok {
			if again, rest, ok := parseUD(append(appendUD(nil, from), payload...)); !ok || again != from || !bytes.Equal(rest, payload) {
				t.Errorf("%v became %v", from, again)
			}
		}
	})
}

// FuzzMessages feeds a stream arbitrary messages while it reads and writes. It
// must end, and yield no more bytes than were announced.
func FuzzMessages(f *testing.F) {
	f.Add([]byte("\x00\x00\x00\x05\x80\x00\x01\x00\xe0\x00\x00\x02\x00\x00\x00\x01"))
	f.Add([]byte("\x00\x02\x00\x00\x80\x00\xff\xff\x00\x02\x00\x00\x00\x00\x00\x00\xe0\x00\x00\x00"))
	f.Fuzz(func(t *testing.T, b []byte) {
		client, server := connect(t, memlink.New())
		read, wrote := make(chan int64), make(chan struct{})
		go func() {
			n, _ := io.Copy(io.Discard, server)
			read <- n
		}()
		go func() {
			defer close(wrote)
			_, _ = server.Write(make([]byte, 2*ringSize))
		}()
		var announced int64
		for ; len(b) >= messageSize; b = b[messageSize:] {
			m := message(binary.BigEndian.Uint32(b))
			if m&opMask == opData {
				announced += int64(m.value())
			}
			client.say(m)
		}
		client.Close()
		<-wrote
		if n := <-read; n > announced {
			t.Errorf("read %d bytes, and %d were announced", n, announced)
		}
	})
}
