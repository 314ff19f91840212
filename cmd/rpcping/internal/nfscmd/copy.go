package nfscmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/treecopy"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/address"
)

// A pair is a source, and the place that its copy is to have.
type pair struct {
	src, dst treecopy.Place

	// isDst says that src is a directory, and dst the new one that the user has named.
	// The same command would then put a second copy inside the first.
	isDst bool
}

// splitArgs takes the destination off the arguments of put or get.
func splitArgs(args []string, names ...string) (sources []string, dst string, err error) {
	if len(args) < 2 {
		return nil, "", cli.WantArgs(args, names...)
	}
	sources, dst = args[:len(args)-1], args[len(args)-1]
	if slices.Contains(args, "") {
		return nil, "", cli.Usagef("an argument is empty")
	}
	if len(sources) > 1 && slices.Contains(args, "-") {
		return nil, "", cli.Usagef("a FILE of - goes with only one source")
	}
	return sources, dst, nil
}

// parseEnd parses the server's end of a copy. local is an argument of the other end.
func (r *run) parseEnd(local string, args ...string) ([]remote, error) {
	files, err := r.parse(args...)
	if _, notRemote := address.ParseRemote(local); err != nil && notRemote == nil {
		return nil, cli.Usagef("the arguments are the wrong way round: the source comes first")
	}
	return files, err
}

// nameInside returns the name that a source has inside a directory. As with cp, DIR/.
// stands for what is in DIR.
func nameInside(source string) string {
	if name := path.Base(source); name != ".." && name != "/" {
		return name
	}
	return "."
}

func isDir(local string) bool {
	info, err := os.Stat(local)
	return err == nil && info.IsDir()
}

// isStream reports whether a local file is a pipe or a device that is to be read or written.
// With --preserve it is a special file to copy, unless a link names it, as /dev/stdin does.
func (r *run) isStream(local string) bool {
	if local == "-" {
		return true
	}
	if info, err := os.Stat(local); err != nil || info.IsDir() || info.Mode().IsRegular() {
		return false
	}
	_, notLink := os.Readlink(local)
	return !r.options.Preserve || notLink == nil
}

// within is [filepath.Join] without its cleaning, since only the system knows where
// "link/.." leads.
func within(dir, name string) string {
	switch {
	case name == ".":
		return dir
	case dir == ".":
		return name
	}
	return strings.TrimRight(filepath.ToSlash(dir), "/") + "/" + name
}

func (r *run) put(ctx context.Context, args []string) error {
	sources, last, err := splitArgs(args, "FILE", "ADDR:/EXPORT/NAME")
	if err != nil {
		return err
	}
	remotes, err := r.parseEnd(sources[0], last)
	if err != nil {
		return err
	}
	dst, first := remotes[0], sources[0]
	if first == "-" && dst.namesDirectory() {
		return cli.Usagef("%q names no file for standard input to go to", dst.shown)
	}
	r.options.Privileged = *cmp.Or(r.server.UID, &r.config.Cred.UID) == 0
	return r.do(ctx, func() (err error) {
		var m *treecopy.Mount
		name, isTree := ".", len(sources) == 1 && first != "-" && isDir(first)
		switch {
		case isTree:
			m, name, err = r.mountNearest(ctx, dst)
		case len(sources) > 1 || dst.namesDirectory():
			m, err = r.mount(ctx, dst.path)
		default:
			m, name, err = r.mountParent(ctx, dst)
		}
		if err != nil {
			return dst.failed(err)
		}
		var pairs []pair
		for _, source := range sources {
			p := pair{treecopy.Local(source), treecopy.Remote(m, name, dst.shown), isTree && name != "."}
			if inside := nameInside(filepath.ToSlash(source)); name == "." && inside != "." {
				p.dst = treecopy.Remote(m, inside, strings.TrimSuffix(dst.shown, "/")+"/"+inside)
			}
			pairs = append(pairs, p)
		}
		if len(sources) == 1 && r.isStream(first) {
			return r.copy(ctx, pairs, dst.shown, func(c *treecopy.Copier) error { return putStream(ctx, c, first, pairs[0].dst) })
		}
		return r.copy(ctx, pairs, dst.shown, nil)
	})
}

// putStream copies a pipe or a device. Opening or reading one may wait for ever, so
// that is left to a goroutine which Ctrl-C need not wait for.
func putStream(ctx context.Context, c *treecopy.Copier, name string, dst treecopy.Place) error {
	r, w := io.Pipe()
	defer r.Close()
	defer context.AfterFunc(ctx, func() { w.CloseWithError(ctx.Err()) })()
	in := os.Stdin
	go func() {
		var err error
		if name != "-" {
			in, err = os.Open(name)
		}
		if err == nil {
			defer in.Close()
			_, err = io.Copy(w, in)
		}
		w.CloseWithError(err)
	}()
	return c.CopyIn(r, name, dst)
}

func (r *run) get(ctx context.Context, args []string) error {
	names, local, err := splitArgs(args, "ADDR:/EXPORT/NAME", "FILE")
	if err != nil {
		return err
	}
	if local == "/dev/stdout" || local == "/dev/fd/1" { // No summary may follow the data there.
		local = "-"
	}
	sources, err := r.parseEnd(local, names...)
	toDir := local != "-" && isDir(local)
	switch {
	case err != nil:
		return err
	case local == "-" && r.JSON:
		return cli.Usagef("--json and a FILE of - would both use standard output")
	case local == "-" && r.options.Recursive:
		return cli.Usagef("-r cannot copy to standard output")
	case len(sources) == 1 && sources[0].namesDirectory() && !r.options.Recursive:
		return cli.Usagef("%q names a directory; -r copies one", sources[0].shown)
	case len(sources) > 1 && !toDir:
		return fmt.Errorf("cannot write %s: several sources need a directory that exists", local)
	}
	r.options.Privileged = os.Geteuid() == 0
	mount := r.mountParent
	if r.options.Recursive {
		mount = r.mountNearest
	}
	return r.do(ctx, func() error {
		var pairs []pair
		var unmounted error
		for _, src := range sources {
			m, name, err := mount(ctx, src)
			if err != nil && (len(sources) == 1 || len(r.clients) == 0 || ctx.Err() != nil) {
				return src.failed(err)
			}
			if err != nil {
				r.Warnf("%v", r.Explain(src.failed(err)))
				unmounted = cli.ErrReported
				continue
			}
			to := local
			if toDir || name != "." && os.IsPathSeparator(local[len(local)-1]) {
				to = within(local, filepath.Base(nameInside(src.path)))
			}
			pairs = append(pairs, pair{treecopy.Remote(m, name, src.shown), treecopy.Local(to), name == "." && !toDir})
		}
		if len(pairs) == 1 && !toDir && r.isStream(pairs[0].dst.String()) {
			return r.copy(ctx, pairs, local, func(c *treecopy.Copier) error { return r.getStream(ctx, c, pairs[0].src, local) })
		}
		return cmp.Or(r.copy(ctx, pairs, local, nil), unmounted)
	})
}

// getStream copies to a pipe or a device. Ctrl-C ends the wait for a pipe's reader,
// whether that has yet to come or has stopped reading.
func (r *run) getStream(ctx context.Context, c *treecopy.Copier, src treecopy.Place, name string) error {
	if name == "-" {
		return c.CopyOut(src, r.Stdout, name)
	}
	var out *os.File
	opened := make(chan error, 1)
	go func() {
		var err error
		out, err = os.OpenFile(name, os.O_WRONLY, 0)
		opened <- err
	}()
	select {
	case <-ctx.Done():
		return ctx.Err()
	case err := <-opened:
		if err != nil {
			return fmt.Errorf("cannot write %s: %w", name, cli.WithoutPath(err))
		}
	}
	defer context.AfterFunc(ctx, func() { out.Close() })()
	return cmp.Or(c.CopyOut(src, out, name), out.Close())
}

// copy copies the pairs to dst, shows the progress, and fills in the session's result.
// If stream is not nil, it does the copying.
func (r *run) copy(ctx context.Context, pairs []pair, dst string, stream func(*treecopy.Copier) error) error {
	r.options.Warn = func(err error) { r.Warnf("%v", r.Explain(err)) }
	if len(pairs) > 1 {
		r.options.SharedDir = dst
	}
	c := treecopy.New(ctx, r.options)
	stopProgress := r.showProgress(c, pairs)
	if stream != nil {
		c.Fail(stream(c))
	} else {
		for _, p := range pairs {
			c.Copy(p.src, p.dst)
		}
	}
	err := c.Wait()
	stopProgress()
	r.result.Files, r.result.Bytes = c.Files.Load(), c.Bytes.Load()

	many, failed := r.options.Recursive || len(pairs) > 1, c.Failed.Load()
	switch {
	case err != nil && ctx.Err() != nil:
		err = errors.New("interrupted")
	case err != nil || failed == 0:
	case !many || failed == 1 && r.result.Files == 0:
		return cli.ErrReported
	default:
		err = fmt.Errorf("%s, and %s copied", units.Plural(failed, "failure"), units.Plural(r.result.Files, "file"))
	}
	if err != nil && many {
		return fmt.Errorf("%w; %s", err, howToFinish(pairs))
	}
	if err != nil || dst == "-" {
		return err
	}
	r.summary = fmt.Sprintf("%s -> %s: ", units.Plural(len(pairs), "source"), dst)
	if len(pairs) == 1 {
		r.summary = fmt.Sprintf("%v -> %v: ", pairs[0].src, pairs[0].dst)
	}
	if many || r.options.Update {
		r.summary += units.Plural(r.result.Files, "file") + ", "
	}
	r.summary += units.Plural(r.result.Bytes, "byte")
	return nil
}

func howToFinish(pairs []pair) string {
	advice := "to finish the copy, run the command again with --update"
	if len(pairs) == 1 && pairs[0].isDst {
		advice += ", and with " + shellWord(strings.TrimSuffix(pairs[0].src.String(), "/")+"/.") + " as its source"
	}
	return advice
}

var plainWord = regexp.MustCompile(`^[\pL\pN_./:@%+,=-]+$`)

// shellWord quotes s if a shell would not take it as it is.
func shellWord(s string) string {
	if plainWord.MatchString(s) {
		return s
	}
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}

// showProgress keeps a status line up, if a person is watching. It adds up the sources
// beside the copy, which so starts at once. stop must be called after the copier's Wait.
func (r *run) showProgress(c *treecopy.Copier, pairs []pair) (stop func()) {
	if !r.Stderr.Live {
		return func() {}
	}
	var total atomic.Int64
	var measuring sync.WaitGroup
	measuring.Go(func() {
		var sum int64
		for _, p := range pairs {
			sum += c.Measure(p.src)
		}
		total.Store(sum)
	})
	start := time.Now()
	stopShowing := r.Stderr.ShowProgress(func() string {
		return progress(c.Bytes.Load(), c.Passed.Load(), total.Load(), time.Since(start))
	})
	return func() {
		stopShowing()
		measuring.Wait()
	}
}

// progress takes the bytes that were moved, those that did not need to be, and the
// number of both that there are in all, or 0 if that is not known.
func progress(moved, passed, total int64, elapsed time.Duration) string {
	done, rate := moved+passed, float64(moved)/elapsed.Seconds()
	switch {
	case total == 0 || done > total:
		return fmt.Sprintf("%s, %s/s", units.Bytes(float64(done)), units.Bytes(rate))
	case done == total:
		return fmt.Sprintf("100%% of %s, waiting for the disk", units.Bytes(float64(total)))
	}
	line := fmt.Sprintf("%3.0f%% of %s", math.Floor(100*float64(done)/float64(total)), units.Bytes(float64(total)))
	if moved > 0 {
		line += fmt.Sprintf(", %s/s, %v left", units.Bytes(rate), time.Duration(math.Ceil(float64(total-done)/rate))*time.Second)
	}
	return line
}
