package nfscmd

import (
	"context"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/terminal"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

// A listedEntry is a line of ls. Its texts are escaped.
type listedEntry struct {
	Name   string `json:"name"`
	Mode   string `json:"mode,omitzero"`
	Links  uint32 `json:"links,omitzero"`
	Owner  string `json:"owner,omitzero"`
	Group  string `json:"group,omitzero"`
	Size   *int64 `json:"size,omitzero"`
	Mtime  string `json:"mtime,omitzero"`
	Target string `json:"target,omitzero"`
}

func (r *run) ls(ctx context.Context, args []string) error {
	if err := cli.WantArgs(args, "ADDR:/DIR"); err != nil {
		return err
	}
	return r.each(ctx, args, func(file remote) error {
		r.result.Entries = []listedEntry{}
		m, name, err := r.mountNearest(ctx, file)
		if err == nil {
			err = r.list(ctx, m.FS, name)
		} else if path.Clean(file.path) == "/" { // In version 3 the exports have no common root.
			for _, export := range r.exports(ctx) {
				r.result.Entries, err = append(r.result.Entries, listedEntry{Name: terminal.Safe(export)}), nil
			}
		}
		if err != nil {
			return err
		}
		slices.SortFunc(r.result.Entries, func(a, b listedEntry) int { return strings.Compare(a.Name, b.Name) })
		r.printEntries()
		return nil
	})
}

// list notes the entries of the mounted directory, or the one file that name names.
func (r *run) list(ctx context.Context, fsys *nfs.FS, name string) error {
	if name != "." {
		info, err := fsys.Lstat(ctx, name)
		if err != nil {
			return err
		}
		return r.noteEntry(ctx, fsys, fs.FileInfoToDirEntry(info))
	}
	for e, err := range fsys.ReadDir(ctx, ".") {
		if err == nil {
			err = r.noteEntry(ctx, fsys, e)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *run) noteEntry(ctx context.Context, fsys *nfs.FS, e fs.DirEntry) error {
	entry := listedEntry{Name: terminal.Safe(e.Name())}
	if info, err := e.Info(); err == nil && r.long {
		attr := nfs.AttrOf(info)
		entry.Mode, entry.Links, entry.Owner, entry.Group = unixMode(info.Mode()), attr.Links, terminal.Safe(attr.Owner), terminal.Safe(attr.Group)
		entry.Size, entry.Mtime = new(info.Size()), info.ModTime().Format(time.RFC3339)
	}
	if e.Type() == fs.ModeSymlink && r.long {
		target, err := fsys.Readlink(ctx, e.Name())
		if err != nil {
			return fmt.Errorf("%s: %w", e.Name(), cli.WithoutPath(err))
		}
		entry.Target = terminal.Safe(target)
	}
	r.result.Entries = append(r.result.Entries, entry)
	return nil
}

// unixMode writes a mode as ls does, which differs from Go's way for all but files and directories.
func unixMode(mode fs.FileMode) string {
	s := []byte(mode.Perm().String())
	s[0] = '?'
	if letter, ok := map[fs.FileMode]byte{
		0: '-', fs.ModeDir: 'd', fs.ModeSymlink: 'l', fs.ModeNamedPipe: 'p', fs.ModeSocket: 's', fs.ModeDevice: 'b', fs.ModeDevice | fs.ModeCharDevice: 'c',
	}[mode.Type()]; ok {
		s[0] = letter
	}
	for i, bit := range []fs.FileMode{fs.ModeSetuid, fs.ModeSetgid, fs.ModeSticky} {
		switch x := &s[3*i+3]; {
		case mode&bit == 0:
		case *x == 'x':
			*x = "sst"[i]
		default:
			*x = "SST"[i]
		}
	}
	return string(s)
}

func (r *run) printEntries() {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 1, ' ', 0)
	for _, e := range r.result.Entries {
		switch {
		case !r.long:
			fmt.Fprintln(&text, e.Name)
		case e.Size == nil:
			fmt.Fprintf(table, "??????????\t?\t?\t?\t?\t?\t%s\n", e.Name)
		default:
			if e.Target != "" {
				e.Name += " -> " + e.Target
			}
			fmt.Fprintf(table, "%s\t%d\t%s\t%s\t%12d\t%s\t%s\n", e.Mode, e.Links, e.Owner, e.Group, *e.Size, e.Mtime, e.Name)
		}
	}
	_ = table.Flush() // A Builder never fails.
	r.Printf("%s", text.String())
}
