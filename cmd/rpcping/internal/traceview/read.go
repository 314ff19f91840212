package traceview

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
)

const (
	maxLine = 1 << 20 // and the longest span
	maxLost = 5       // failed connections that are described
	maxText = 64      // bytes kept of a name

	// maxBinary is how far to look for a trace in a file that is not text. A log
	// that was truncated while open starts with a long run of zeros.
	maxBinary = 256 << 20
)

// A File is what one trace holds.
type File struct {
	Ends []*End

	// Completions counts the work completions, those of no call included, and
	// Failures those among them with each status other than success. Requests
	// has the same completions by name.
	Completions int
	Failures    map[string]int
	Requests    map[string]*Requests

	// Lost has the peer and the cause of each of the first connections that failed.
	Lost []string

	// Damaged counts the lines on which something could not be read.
	Damaged int

	// Warnings say what was left out.
	Warnings []string

	paths map[Link]Path // over each connection's life
}

// Requests sums up the completions of one name.
type Requests struct {
	Count          int
	Total, Longest time.Duration // from post to completion, where the trace says
}

// Read reads a trace in either format. It stops, with a warning, after limit
// spans or events, each of which takes up to about 300 bytes of memory. What is
// damaged is left out with a warning too, as long as anything can be read.
func Read(ctx context.Context, r io.Reader, limit int) (*File, error) {
	return readFile(ctx, r, limit, nil)
}

// readFile also gives each span to export, unless that is nil, and then carries on
// past the limit for its sake.
func readFile(ctx context.Context, r io.Reader, limit int, export func(*jsonSpan) error) (*File, error) {
	b := &builder{File: File{Failures: map[string]int{}, Requests: map[string]*Requests{}, paths: map[Link]Path{}}, texts: map[string]string{}}
	linux, spans := newLinuxParser(b), &spanParser{builder: b, ends: map[string]*End{}, limit: limit, export: export}
	objects := splitter{object: spans.object, damage: spans.damage}
	in := bufio.NewReaderSize(r, maxLine)
	var size int64
	binary, blank := false, true
	for number, last := 1, false; !last; {
		text, err := in.ReadSlice('\n')
		last = err == io.EOF
		if last || errors.Is(err, bufio.ErrBufferFull) {
			err = nil
		}
		if err = cmp.Or(ctx.Err(), err, spans.exportErr); err != nil {
			return nil, err
		}
		if linux.used >= limit || spans.used >= limit && export == nil {
			if len(bytes.TrimSpace(text)) > 0 {
				b.Warnings = append(b.Warnings, fmt.Sprintf("only its first %d spans or events were read, to bound memory", limit))
			}
			objects = splitter{}
			break
		}
		if linux.used == 0 && spans.used == 0 {
			size += int64(len(text))
			binary, blank = binary || bytes.IndexByte(text, 0) >= 0, blank && len(bytes.TrimSpace(text)) == 0
			if binary && size > maxBinary {
				break
			}
		}
		// The first line that can be used decides the format.
		if text = bytes.TrimPrefix(text, []byte("\ufeff")); spans.used == 0 {
			linux.line(text)
		}
		if linux.used == 0 {
			objects.feed(text, number)
		}
		if bytes.HasSuffix(text, []byte("\n")) {
			number++
		}
	}
	objects.end()

	switch {
	case spans.exportErr != nil:
		return nil, spans.exportErr
	case linux.refusal != nil && len(linux.begun)+len(b.Ends)+spans.used == 0:
		return nil, linux.refusal
	case linux.used > 0:
		linux.finish()
	case spans.used > 0:
		spans.finish()
	case blank:
		return nil, errors.New("it is empty")
	case binary:
		return nil, errors.New("it is not text; decompress the file, or turn a trace.dat into text with \"trace-cmd report\"")
	case spans.firstRefusal != nil:
		return nil, spans.firstRefusal
	default:
		return nil, errors.New("it has neither spans, as --trace writes them, nor Linux's rpcrdma tracepoints")
	}
	for _, e := range b.Ends {
		slices.SortStableFunc(e.Spans, func(a, b Span) int {
			return cmp.Or(cmp.Compare(a.Start, b.Start), cmp.Compare(a.Duration, b.Duration))
		})
	}
	return &b.File, nil
}

// A builder is a File in the making.
type builder struct {
	File
	texts map[string]string
}

// text returns a shared copy of s, cut to a bounded length.
func (b *builder) text(s string) string {
	s = s[:min(len(s), maxText)]
	shared, ok := b.texts[s]
	if !ok {
		shared = strings.Clone(s)
		b.texts[shared] = shared
	}
	return shared
}

func (b *builder) count(s Span) {
	if b.Completions++; s.Status != Success {
		b.Failures[s.Status]++
	}
	r := b.Requests[s.Name]
	if r == nil {
		r = new(Requests)
		b.Requests[s.Name] = r
	}
	r.Count++
	r.Total, r.Longest = r.Total+s.Duration, max(r.Longest, s.Duration)
}
