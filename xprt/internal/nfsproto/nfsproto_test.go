package nfsproto

import (
	"encoding/hex"
	"io/fs"
	"slices"
	"syscall"
	"testing"
	"time"
)

func encodeSample(e *Encoder) {
	e.Uint64(1<<32 | 2)
	e.String("abcde")
	e.Bitmap(BitmapOf(AttrType, AttrMode))
	e.StateID(CurrentStateID)
	e.Time4(time.Unix(-1, 7))
	e.Channel(Channel{1, 2, 3, 4, 5})
}

func decodeSample(d *Decoder) bool {
	return !slices.Contains([]bool{
		d.Uint64() == 1<<32|2,
		string(d.Opaque(5)) == "abcde",
		d.Bitmap() == Bitmap{2, 2},
		d.StateID() == CurrentStateID,
		d.Time4().Equal(time.Unix(-1, 7)),
		d.Channel() == Channel{1, 2, 3, 4, 5},
	}, false)
}

func TestCursor(t *testing.T) {
	const want = "0000000100000002" + "000000056162636465000000" + "000000020000000200000002" +
		"00000001000000000000000000000000" + "ffffffffffffffff00000007" +
		"00000000000000010000000200000003000000040000000500000000"
	e := Encoder{Msg: make([]byte, 0, 256)}
	allocs := testing.AllocsPerRun(10, func() {
		e.Msg = e.Msg[:0]
		encodeSample(&e)
		if d := (Decoder{Msg: e.Msg}); !decodeSample(&d) || d.Err != nil || d.Left() != 0 {
			t.Fatalf("decoding stopped at %d: %v", d.Off, d.Err)
		}
	})
	if got := hex.EncodeToString(e.Msg); got != want || allocs != 0 {
		t.Errorf("%s, in %v allocations; want %s, in none", got, allocs, want)
	}
	for n := range len(e.Msg) {
		d := Decoder{Msg: e.Msg[:n]}
		if decodeSample(&d); d.Err != ErrShort {
			t.Errorf("cut to %d bytes: %v", n, d.Err)
		}
	}
	d := Decoder{Msg: e.Msg, Off: 8}
	if b := d.Opaque(4); b != nil || d.Err != ErrTooLong || d.Word() != 0 {
		t.Errorf("an opaque over its limit: %q, %v", b, d.Err)
	}
}

func TestBitmap(t *testing.T) {
	var e Encoder
	e.Words(5, 1<<AttrSize, 0, 1<<(AttrXattrSupport-64), 0, 1)
	got := slices.Collect((&Decoder{Msg: e.Msg}).Bitmap().All)
	if want := []int{AttrSize, AttrXattrSupport, UnknownAttr}; !slices.Equal(got, want) {
		t.Errorf("%v, want %v", got, want)
	}
}

func TestStatuses(t *testing.T) {
	got := []string{NFS3.StatusName(10008), NFS4.StatusName(10008), Mount3.StatusName(13), NFS4.StatusName(13), NFS4.StatusName(10073)}
	if want := []string{"NFS3ERR_JUKEBOX", "NFS4ERR_DELAY", "MNT3ERR_ACCES", "NFS4ERR_ACCESS", ""}; !slices.Equal(got, want) {
		t.Errorf("%q, want %q", got, want)
	}
	for errno, want := range map[syscall.Errno]uint32{syscall.ESTALE: 70, syscall.EINVAL: 22, syscall.ENOTEMPTY: 66, syscall.EPIPE: 5} {
		if got := StatusOf(errno); got != want {
			t.Errorf("%v is status %d, want %d", errno, got, want)
		}
	}
}

func TestModes(t *testing.T) {
	for fileType := uint32(TypeRegular); fileType <= TypeFIFO; fileType++ {
		if got := TypeOfMode(ModeOfType(fileType) | 0o644); got != fileType {
			t.Errorf("type %d comes back as %d", fileType, got)
		}
	}
	mode := fs.ModeSetuid | fs.ModeSticky | 0o751
	if ModeOfPerm(0o105751) != mode || PermOfMode(mode|fs.ModeDir) != 0o5751 {
		t.Errorf("%v and %o", ModeOfPerm(0o105751), PermOfMode(mode))
	}
}
