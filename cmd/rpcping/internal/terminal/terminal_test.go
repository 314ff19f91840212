package terminal

import (
	"bytes"
	"strings"
	"testing"
)

func TestSafe(t *testing.T) {
	for in, want := range map[string]string{
		`plain "größe" \ �`: `plain "größe" \ �`,
		"\x1b[2J\r\n\t\x7f": `\x1b[2J\r\n\t\x7f`,
		"\x9b\u009b\u202e":  `\x9b\u009b\u202e`,
	} {
		if got := Safe(in); got != want {
			t.Errorf("%q became %q, want %q", in, got, want)
		}
	}
}

func TestOutputTakesDownTheStatusLine(t *testing.T) {
	var screen bytes.Buffer
	stderr := &Terminal{w: &screen, fd: -1, Live: true}
	stdout := &Terminal{w: &screen, fd: -1, Live: true, Status: stderr}
	stderr.SetStatus(strings.Repeat("x", 500))
	stdout.Printf("one\n")
	stdout.Printf("two\n")
	stderr.SetStatus("\a")
	stderr.Printf("three\n")
	if want := eraseLine + strings.Repeat("x", 99) + eraseLine + "one\ntwo\n" + eraseLine + `\a` + eraseLine + "three\n"; screen.String() != want {
		t.Errorf("got %q, want %q", &screen, want)
	}
}
