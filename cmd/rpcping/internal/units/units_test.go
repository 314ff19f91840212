package units

import (
	"testing"
	"time"
)

func TestFormats(t *testing.T) {
	for got, want := range map[string]string{
		Bytes(1023): "1023 B", Bytes(1536): "1.50 KiB", Bytes(200 << 20): "200 MiB",
		ExactSize(0): "0", ExactSize(1025): "1025", ExactSize(3 << 20): "3 MiB",
		Duration(41_700): "41.7 µs", Duration(9_996_000): "10.0 ms", Duration(time.Minute): "60.0 s",
	} {
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
