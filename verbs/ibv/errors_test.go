//go:build ibv && cgo && linux

package ibv

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
)

func wantError(t *testing.T, err, target error, words ...string) {
	t.Helper()
	if err == nil || target != nil && !errors.Is(err, target) {
		t.Fatalf("got error %v, want one that matches %v", err, target)
	}
	for _, w := range words {
		if !strings.Contains(err.Error(), w) {
			t.Errorf("%q does not say %q", err, w)
		}
	}
}

func TestCheckHost(t *testing.T) {
	root := t.TempDir()
	for _, step := range []struct{ cure, file string }{
		{"load the card's driver", "sys/class/infiniband/mlx5_0"},
		{"modprobe ib_uverbs", "dev/infiniband/uverbs3"},
		{"modprobe rdma_ucm", "dev/infiniband/rdma_cm"},
	} {
		wantError(t, checkHost(root), ErrNoDevice, step.cure)
		path := filepath.Join(root, step.file)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, nil, 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	if err := checkHost(root); err != nil {
		t.Error(err)
	}
}

// No device has or reaches a loopback address, whether or not the host has one.
func TestNoDevice(t *testing.T) {
	p := New(nil)
	_, err := p.Resolve(t.Context(), "127.0.0.1:20049", verbs.QPConfig{})
	wantError(t, err, ErrNoDevice)
	_, err = p.Listen(t.Context(), "127.0.0.1:0")
	wantError(t, err, ErrNoDevice)
	_, err = p.OpenDatagram(t.Context(), netip.MustParseAddr("127.0.0.1"), 1, verbs.QPConfig{})
	wantError(t, err, ErrNoDevice)
}

func TestBadConfig(t *testing.T) {
	for field, cfg := range map[string]*Config{
		"ACKTimeout":        {ACKTimeout: -1},
		"CompletionVectors": {CompletionVectors: []int{-1}},
	} {
		_, err := New(cfg).Listen(t.Context(), "127.0.0.1:0")
		wantError(t, err, nil, "Config."+field)
	}
}

func TestACKExponent(t *testing.T) {
	for timeout, want := range map[time.Duration]uint8{
		1: 1, ackTimeoutUnit << 14: 14, ackTimeoutUnit<<14 + 1: 15, ackTimeoutUnit << maxACKExponent: 31,
	} {
		if got := ackExponent(timeout); got != want {
			t.Errorf("%v: got %d, want %d", timeout, got, want)
		}
	}
}

func TestUseWindows(t *testing.T) {
	const type2B = 1 << 24
	card := func(vendor, flags uint32) (t traits) {
		t.name, t.rxe = fmt.Sprintf("%#x", vendor), vendor == vendorRXE
		setUint32(&t.attr.vendor_id, vendor)
		setUint32(&t.attr.device_cap_flags, flags)
		return t
	}
	for _, c := range []struct {
		traits
		mode windowPolicy
		want bool
	}{
		{card(vendorMellanox, type2B), automatic, true},
		{card(vendorMellanox, type2B), noWindows, false},
		{card(vendorMellanox, 0), automatic, false},
		{card(0x8086, type2B), automatic, false},
		{card(vendorRXE, type2B), automatic, false},
		{card(vendorRXE, type2B), unsafeWindows, true},
		{card(vendorSIW, 0), unsafeWindows, false},
	} {
		got, note := c.useWindows(c.mode)
		if got != c.want || (note == "") != (got || c.mode == noWindows) {
			t.Errorf("vendor %s in mode %d: windows %v with note %q, want %v", c.name, c.mode, got, note, c.want)
		}
	}
}

// setUint32 sets a field of a C type, which a test cannot name.
func setUint32[T ~uint32](field *T, value uint32) { *field = T(value) }

func TestRejection(t *testing.T) {
	wantError(t, rejection(&traits{}, rejInvalidServiceID), verbs.ErrRefused)
	wantError(t, rejection(&traits{}, rejInvalidMTU), verbs.ErrMTU)
	wantError(t, rejection(&traits{}, 3), verbs.ErrRejected, "reason 3")
	wantError(t, rejection(&traits{iwarp: true}, -int(syscall.ECONNRESET)), verbs.ErrRefused)
}

func TestSendWithInvalidate(t *testing.T) {
	const memoryExtensions = 1 << 21
	for vendor, want := range map[uint32]bool{vendorMellanox: true, vendorIntel: true, vendorBroadcom: false} {
		var card traits
		setUint32(&card.attr.vendor_id, vendor)
		setUint32(&card.attr.device_cap_flags, memoryExtensions)
		if got := card.ops().Has(verbs.OpSendWithInv); got != want {
			t.Errorf("vendor %#x: got %v, want %v", vendor, got, want)
		}
	}
}

func TestKeysRecur(t *testing.T) {
	if card := new(traits); !card.keysRecur(false) || card.keysRecur(true) {
		t.Error("a card's keys recur with plain registrations, and only with them")
	}
}

func TestAcceptedDepths(t *testing.T) {
	const chelsio = 0x1425
	for _, c := range []struct {
		vendor uint32
		iwarp  bool
		serves int
	}{
		{vendorIntel, false, 1}, {chelsio, true, 1}, {vendorIntel, true, 2}, {vendorSIW, true, 2},
	} {
		card := traits{iwarp: c.iwarp, siw: c.vendor == vendorSIW}
		setUint32(&card.attr.vendor_id, c.vendor)
		got := card.accepted(cmEvent{peer: verbs.ConnParam{ResponderResources: 1, InitiatorDepth: 2}})
		if got.ResponderResources != c.serves || got.InitiatorDepth != 3-c.serves {
			t.Errorf("%+v: got %+v", c, got)
		}
	}
}

// librdmacm can report an address as resolved and leave its ID with no device.
func TestResolvedWithoutDevice(t *testing.T) {
	const addrResolved = 0
	id := &cmID{steps: make(chan cmEvent, 1)}
	setNew(&id.c)
	wantError(t, id.handle(cmEvent{kind: addrResolved}), syscall.ENODEV)
}

// setNew points a field at a zero value of a C type.
func setNew[T any](field **T) { *field = new(T) }

func TestSysfsEntry(t *testing.T) {
	class := filepath.Join(t.TempDir(), "infiniband_verbs")
	path := filepath.Join(class, "uverbs0")
	must(t, os.MkdirAll(path, 0o755))
	entry, err := findEntry(path)
	must(t, err)
	check := func(when string, want bool) {
		t.Helper()
		if got := entry.gone(); got != want {
			t.Errorf("%s: gone is %v", when, got)
		}
	}
	check("at first", false)
	must(t, os.Rename(path, path+".old"))
	check("after a removal", true)
	must(t, os.Mkdir(path, 0o755))
	check("with another device in its place", true)
	must(t, os.Rename(class, class+".old"))
	check("with no sysfs", false)
	must(t, os.MkdirAll(path, 0o755))
	check("with another sysfs", false)
}

func TestZoneSurvives(t *testing.T) {
	for _, text := range []string{"[fe80::1%lo]:20049", "[fe80::1%9999]:1", "[2001:db8::1]:2", "192.0.2.1:3"} {
		want := netip.MustParseAddrPort(text)
		sa, err := sockaddr(want)
		must(t, err)
		if got := addrPort(sa); got != want {
			t.Errorf("got %v, want %v", got, want)
		}
	}
}

func TestPortCounters(t *testing.T) {
	dir := t.TempDir()
	p := newPort(dir)
	for _, step := range []struct {
		when                       string
		timeouts, symbols, notices string
		want                       tally
	}{
		{"at first", "100", "N/A", "7", tally{}},
		{"after growth", "103", "5", "9", tally{3, 2}},
		{"after a reset", "1", "6", "9", tally{5, 2}},
	} {
		for file, value := range map[string]string{
			"hw_counters/local_ack_timeout_err": step.timeouts, "counters/symbol_error": step.symbols, "hw_counters/np_cnp_sent": step.notices,
		} {
			path := filepath.Join(dir, file)
			must(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(value+"\n"), 0o600)))
		}
		before := *p.latest.Load()
		if p.read = time.Now().Add(time.Hour); p.count() != before {
			t.Errorf("%s: the files were read while the last reading was fresh", step.when)
		}
		if p.read = (time.Time{}); p.count() != step.want {
			t.Errorf("%s: got %+v, want %+v", step.when, p.count(), step.want)
		}
	}
}
