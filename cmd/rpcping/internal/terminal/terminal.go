// Package terminal writes to standard output and standard error: colour, a status
// line, and a peer's text made safe to print.
package terminal

import (
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode"
	"unicode/utf8"

	"golang.org/x/term"
)

// A Style is the parameter of an SGR escape.
type Style string

const (
	Bold    Style = "1"
	Dim     Style = "2"
	Red     Style = "31"
	Green   Style = "32"
	Yellow  Style = "33"
	Magenta Style = "35"
	Cyan    Style = "36"
)

const eraseLine = "\r\x1b[K"

// A Terminal is standard output or standard error, whatever it leads to. It is
// safe for concurrent use, and remembers its first failed write.
type Terminal struct {
	w     io.Writer
	fd    int
	Live  bool // a person is watching, and lines can be redrawn
	color bool

	// Status is the terminal whose status line this one's output must not run
	// into, if that is another.
	Status *Terminal

	mu      sync.Mutex
	showing bool // a status line is up
	err     error
}

// New returns a terminal that writes to w, and is live if a person watches that.
func New(w io.Writer) *Terminal {
	t := &Terminal{w: w}
	if f, ok := w.(*os.File); ok {
		t.fd = int(f.Fd())
		t.Live = term.IsTerminal(t.fd) && os.Getenv("TERM") != "dumb" && enableEscapes(f)
	}
	t.color = t.Live && os.Getenv("NO_COLOR") == ""
	return t
}

// Write takes down any status line first.
func (t *Terminal) Write(p []byte) (int, error) {
	if t.Status != nil && t.Live {
		t.Status.SetStatus("")
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.showing {
		t.showing = false
		_, _ = io.WriteString(t.w, eraseLine) // the next write fails too
	}
	n, err := t.w.Write(p)
	if t.err == nil {
		t.err = err
	}
	return n, err
}

// Printf prints its arguments as they are: pass a peer's text through Safe.
func (t *Terminal) Printf(format string, a ...any) { fmt.Fprintf(t, format, a...) }

// Failure returns the error of the first write that failed.
func (t *Terminal) Failure() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.err
}

// Paint styles s, if the terminal shows colour.
func (t *Terminal) Paint(st Style, s string) string {
	if !t.color {
		return s
	}
	return "\x1b[" + string(st) + "m" + s + "\x1b[0m"
}

// Width is the number of columns, or 100 if there is no terminal to ask.
func (t *Terminal) Width() int {
	if t.Live {
		if w, _, err := term.GetSize(t.fd); err == nil && w > 0 {
			return w
		}
	}
	return 100
}

// SetStatus shows a plain line that the next output replaces. It does nothing
// in a pipe.
func (t *Terminal) SetStatus(line string) {
	if !t.Live {
		return
	}
	runes := []rune(Safe(line))
	runes = runes[:min(len(runes), t.Width()-1)]
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.showing || line != "" {
		_, _ = io.WriteString(t.w, eraseLine+string(runes)) // progress is not worth an error
	}
	t.showing = line != ""
}

// ShowProgress keeps line's result in the status line until stop is called.
// line runs on another goroutine, and never after stop.
func (t *Terminal) ShowProgress(line func() string) (stop func()) {
	if !t.Live {
		return func() {}
	}
	var wg sync.WaitGroup
	done := make(chan struct{})
	wg.Go(func() {
		tick := time.NewTicker(200 * time.Millisecond)
		defer tick.Stop()
		for {
			select {
			case <-tick.C:
				t.SetStatus(line())
			case <-done:
				t.SetStatus("")
				return
			}
		}
	})
	return sync.OnceFunc(func() { close(done); wg.Wait() })
}

// PrintWrapped prints head, which fills indent columns, and then text in the
// columns from there up to width.
func PrintWrapped(t *Terminal, head string, indent, width int, text string) {
	line := ""
	for word := range strings.FieldsSeq(text) {
		if line != "" && indent+utf8.RuneCountInString(line+word) > width {
			t.Printf("%s%s\n", head, line[:len(line)-1])
			head, line = strings.Repeat(" ", indent), ""
		}
		line += word + " "
	}
	t.Printf("%s%s\n", head, strings.TrimSuffix(line, " "))
}

// Safe escapes whatever in s could move the cursor, start a new line or hide text.
func Safe(s string) string {
	var b strings.Builder
	for len(s) > 0 {
		r, n := utf8.DecodeRuneInString(s)
		if unicode.IsGraphic(r) && (r != utf8.RuneError || n > 1) {
			b.WriteString(s[:n])
		} else {
			b.WriteString(strings.Trim(strconv.QuoteToASCII(s[:n]), `"`))
		}
		s = s[n:]
	}
	return b.String()
}
