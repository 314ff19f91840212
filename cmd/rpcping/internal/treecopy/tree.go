package treecopy

import (
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/text/unicode/norm"
)

// maxDepth is as deep as a path of 4096 bytes can go. It ends the descent on a
// server whose directories form a loop.
const maxDepth = 2048

var errTooDeep = fmt.Errorf("it lies more than %d directories deep", maxDepth)

// Copy starts to copy what is at src, so that it comes to be at dst. A directory that
// is there already is filled, and any other file is replaced.
func (c *Copier) Copy(src, dst Place) {
	from, err := src.lookUp(c.ctx)
	switch {
	case err != nil:
	case !from.exists():
		err = syscall.ENOENT
	case c.Recursive:
	case from.IsDir():
		err = errors.New("it is a directory; -r copies one")
	case !c.Preserve:
		err = from.checkRegular()
	}
	if err != nil {
		c.Fail(src.failed("read", err))
		return
	}
	if !from.IsDir() && !from.Mode().IsRegular() && dst.typed != "" {
		dst.name = dst.typed // A link replaces a link, and never what that leads to.
	}
	if top := path.Base(src.shown); top == "." || top == ".." || !c.Exclude.match([]string{top}, from.IsDir()) {
		(&walk{Copier: c, parts: []string{top}}).copy(from, dst, false, &c.pending)
	}
}

// A walk is the copy of one source. It goes through the tree on one goroutine, and
// starts others for the files.
type walk struct {
	*Copier
	parts []string // the path of the source's entry, from the source's own name on

	// output is the top of the destination, and outputDir is that directory, open.
	output    entry
	outputDir dir
}

// copy copies one entry, and adds to group what it leaves running. isNew says that
// this copy has made the directory of dst, which saves looking there.
func (w *walk) copy(src entry, dst Place, isNew bool, group *sync.WaitGroup) {
	if err := w.claim(src.Place, dst); err != nil {
		w.Fail(err)
		return
	}
	isTop := len(w.parts) == 1
	findOld := func() (old entry, err error) {
		if isNew {
			return entry{Place: dst}, nil
		}
		switch old, err = dst.lookUp(w.ctx); {
		case err != nil || !old.exists():
		case isTop && src.Mode().IsRegular(): // The user may have meant what the name leads to.
			err = old.checkRegular()
		case old.IsDir() && !src.IsDir():
			err = syscall.EISDIR
		case !old.IsDir() && src.IsDir():
			err = syscall.ENOTDIR
		}
		return old, dst.failed("write", err)
	}
	if src.IsDir() {
		old, err := findOld()
		if err == nil {
			err = w.copyDir(src, old, group)
		}
		w.Fail(err)
		return
	}
	first, isFirst := w.firstNameOf(src)
	w.start(group, src.Size(), func() error {
		old, err := findOld()
		if err == nil {
			err = w.copyLeaf(src, old, first, isFirst)
		}
		if isFirst {
			// A newer file that --update has kept may have other contents than the source.
			isOther := w.Update && isCurrent(src, old) && !old.ModTime().Equal(src.ModTime())
			if isOther {
				w.notes.add("hard links")
			}
			first.finish(dst, err == nil && !isOther)
		}
		return err
	})
}

// claim fails if dst is a name in SharedDir that another source has taken.
func (w *walk) claim(src, dst Place) error {
	if w.SharedDir == "" {
		return nil
	}
	name, dir := path.Clean(dst.shown), path.Clean(filepath.ToSlash(w.SharedDir))
	if name == dir || path.Dir(name) != dir {
		return nil
	}
	if other, ok := w.taken[name]; ok {
		return fmt.Errorf("cannot copy %v: %v goes to %v already", src, other, dst)
	}
	w.taken[name] = src.shown
	return nil
}

// copyDir copies a directory. old is what was at the destination.
func (w *walk) copyDir(src, old entry, group *sync.WaitGroup) error {
	if len(w.parts) > maxDepth {
		return src.failed("read", errTooDeep)
	}
	from, err := src.dir.openDir(w.ctx, src.name, src.listed)
	if err != nil {
		return src.failed("read", err)
	}
	to, err := w.makeDir(src, from, old)
	if err != nil {
		from.close()
		return err
	}
	var filling sync.WaitGroup
	w.copyEntries(src, from, old, to, &filling)

	// Each new entry changes the directory's times, and its mode may forbid new entries.
	finish := func() error {
		filling.Wait()
		from.close()
		to.close()
		if w.Stopped() || old.exists() && !w.Preserve {
			return nil
		}
		return w.setAttrs(src, old.Place, entry{})
	}
	if !w.start(group, 0, finish) {
		return finish()
	}
	return nil
}

// makeDir opens the destination's directory, which it makes if need be.
func (w *walk) makeDir(src entry, from dir, old entry) (to dir, err error) {
	isOutput := src.failed("copy", errors.New("it is the destination itself"))
	if w.outputDir != nil && w.isOutput(src, from) {
		return nil, isOutput
	}
	if !old.exists() {
		if err := old.dir.Mkdir(w.ctx, old.name, w.firstPerm(src, entry{})); err != nil {
			return nil, old.failed("write", err)
		}
	}
	if to, err = old.dir.openDir(w.ctx, old.name, nil); err != nil || w.outputDir != nil {
		return to, old.failed("write", err)
	}
	w.outputDir = to
	if w.output, err = old.lookUp(w.ctx); err != nil {
		err = old.failed("write", err)
	} else if old.exists() && w.isOutput(src, from) {
		err = isOutput
	}
	if err != nil {
		to.close()
	}
	return to, err
}

// isOutput reports whether a directory of the source is the top of the destination, as
// it can be where this host serves or has mounted the export. The two ends need not
// number files alike, so a likely one is tested: a name made there must show here.
func (w *walk) isOutput(src entry, from dir) bool {
	sameNumber := src.FileID == w.output.FileID
	sameName := len(w.parts) > 1 && src.name == path.Base(path.Clean(w.output.shown))
	if !sameNumber && !sameName {
		return false
	}
	probe := w.hiddenBeside(w.output.in(w.outputDir, "."))
	defer w.tidy(probe)
	if probe.dir.Mkdir(w.ctx, probe.name, 0o700) != nil {
		return false // If nothing can be made there, the copy cannot grow there either.
	}
	_, err := from.Lstat(w.ctx, probe.name)
	return err == nil
}

func (w *walk) copyEntries(src entry, from dir, old entry, to dir, filling *sync.WaitGroup) {
	spellings := map[string]string{} // the names so far, by their folded form
	for e, err := range w.entries(src, from) {
		if err != nil {
			w.Fail(err)
			continue
		}
		dst := old.in(to, e.name)
		folded := strings.ToLower(norm.NFC.String(e.name))
		if twin, ok := spellings[folded]; ok {
			filling.Wait()
			if w.areOneName(old.in(to, twin), dst) {
				w.Fail(e.failed("copy", fmt.Errorf("the destination takes its name for that of %s", twin)))
				continue
			}
		}
		spellings[folded] = e.name
		w.copy(e, dst, !old.exists(), filling)
	}
}

// areOneName reports whether the destination ignores the difference in case or in
// Unicode's form between two names, so that the second file would replace the first.
func (w *walk) areOneName(first, second Place) bool {
	a, errA := first.lookUp(w.ctx)
	b, errB := second.lookUp(w.ctx)
	if errA != nil || errB != nil || !a.exists() || !b.exists() {
		return false
	}
	return a.FileID == b.FileID && (a.IsDir() || a.Links < 2)
}

// entries lists what is to be copied of a directory, and keeps w.parts in step. It
// goes on after an error about one entry.
func (w *walk) entries(src entry, from dir) iter.Seq2[entry, error] {
	return func(yield func(entry, error) bool) {
		depth := len(w.parts)
		defer func() { w.parts = w.parts[:depth] }()
		for listed, err := range from.list(w.ctx) {
			if err != nil {
				yield(entry{}, src.failed("read", err))
				return
			}
			w.parts = append(w.parts[:depth], listed.Name())
			if strings.HasPrefix(listed.Name(), w.hidden) || w.Exclude.match(w.parts, listed.IsDir()) {
				continue
			}
			e := entry{Place: src.in(from, listed.Name()), listed: listed}
			if e.FileInfo, err = listed.Info(); err == nil {
				e.Attr = from.attr(e.FileInfo)
			}
			if w.Stopped() || !yield(e, e.failed("read", err)) {
				return
			}
		}
	}
}

// copyLeaf copies anything but a directory. first is nil unless the source is one of
// several names of a file.
func (c *Copier) copyLeaf(src, old entry, first *firstName, isFirst bool) error {
	if c.Update && isCurrent(src, old) {
		c.Passed.Add(src.Size())
		return nil
	}
	if first != nil && !isFirst {
		if linked, err := c.link(src, first, old); linked || err != nil {
			return err
		}
	}
	switch {
	case src.Mode().IsRegular():
		return c.copyFile(src, old)
	case src.Mode().Type() == fs.ModeSymlink:
		target, err := src.dir.Readlink(c.ctx, src.name)
		if err != nil {
			return src.failed("read", err)
		}
		if c.Update && old.exists() && old.Mode().Type() == fs.ModeSymlink {
			if there, err := old.dir.Readlink(c.ctx, old.name); err == nil && there == target {
				return c.setAttrs(src, old.Place, entry{})
			}
		}
		return c.makeNode(src, old, func(p Place) error { return p.dir.Symlink(c.ctx, target, p.name) })
	case c.Preserve:
		mode := src.Mode().Type() | c.firstPerm(src, entry{})
		return c.makeNode(src, old, func(p Place) error { return p.dir.Mknod(c.ctx, p.name, mode, src.Major, src.Minor) })
	}
	return src.failed("copy", errors.New("it is a device, a pipe or a socket, which only --preserve copies"))
}

func isCurrent(src, old entry) bool {
	switch {
	case !old.exists():
		return false
	case !src.Mode().IsRegular() || !old.Mode().IsRegular():
		return false
	}
	return old.Size() == src.Size() && !old.ModTime().Before(src.ModTime())
}

// makeNode makes something that has no contents, and so is whole at once.
func (c *Copier) makeNode(src, old entry, create func(Place) error) error {
	build := func(p Place) error {
		if err := create(p); err != nil {
			return p.failed("write", err)
		}
		return c.setAttrs(src, p, entry{})
	}
	if old.exists() {
		return c.replace(old.Place, build)
	}
	return build(old.Place)
}

// Measure returns the bytes in the regular files that Copy would go through. It may be
// called from another goroutine, and gives up once the copier has stopped.
func (c *Copier) Measure(src Place) int64 {
	e, err := src.lookUp(c.ctx)
	if err != nil || !e.exists() {
		return 0
	}
	return (&walk{Copier: c, parts: []string{path.Base(src.shown)}}).measure(e)
}

func (w *walk) measure(src entry) (size int64) {
	if src.Mode().IsRegular() {
		return src.Size()
	}
	if !src.IsDir() || len(w.parts) > maxDepth {
		return 0
	}
	from, err := src.dir.openDir(w.ctx, src.name, src.listed)
	if err != nil {
		return 0 // The copy reports it.
	}
	defer from.close()
	for e, err := range w.entries(src, from) {
		if err == nil {
			size += w.measure(e)
		}
	}
	return size
}
