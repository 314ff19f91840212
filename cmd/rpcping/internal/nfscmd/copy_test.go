package nfscmd

import (
	"testing"
	"time"
)

func TestProgress(t *testing.T) {
	for got, want := range map[string]string{
		progress(2048, 0, 0, time.Second):       "2.00 KiB, 2.00 KiB/s",
		progress(0, 1024, 4096, time.Second):    " 25% of 4.00 KiB",
		progress(1024, 1024, 4096, time.Second): " 50% of 4.00 KiB, 1.00 KiB/s, 2s left",
		progress(2048, 2048, 4096, time.Second): "100% of 4.00 KiB, waiting for the disk",
		shellWord("nfs1:/export/größe/."):       "nfs1:/export/größe/.",
		shellWord("it's $HOME/."):               `'it'\''s $HOME/.'`,
	} {
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
