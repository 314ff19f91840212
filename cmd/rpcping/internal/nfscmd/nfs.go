// Package nfscmd is 'rpcping nfs', which copies, lists and removes the files of an
// NFS server.
package nfscmd

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"slices"
	"strings"

	"go.opentelemetry.io/otel/trace"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/nfsserve"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/terminal"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/treecopy"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
)

// Command is 'rpcping nfs'.
var Command = &cli.Command{
	Name:    "nfs",
	Summary: "Use or be an NFS server: nfs put, get, ls, rm, mkdir, df, serve",
	Usage: []string{
		"put [-r] FILE... ADDR:/EXPORT/NAME",
		"get [-r] ADDR:/EXPORT/NAME... FILE",
		"ls [-l] ADDR:/DIR",
		"rm [-r] ADDR:/EXPORT/NAME...",
		"mkdir [-p] ADDR:/EXPORT/DIR...",
		"df ADDR:/DIR...",
	},
	About: `
Speaks NFS version 4.1 or 3 over RDMA. Version 3's MOUNT goes over TCP. A file
on a server may also be written nfs://ADDR/EXPORT/NAME?OPTION=VALUE, with the
options of mount.

put and get give a file its name only once it is whole and on disk. Several
sources, or a destination that ends in /, keep the sources' names. A FILE of -
is standard input or output.

With -r, a destination that does not exist becomes the copy of the directory,
and one that exists gets the copy inside it. DIR/. means what is in DIR.`,
	Examples: []string{
		"rpcping nfs put big.bin nfs1:/export/big.bin --trace put.json",
		"rpcping nfs get nfs://[2001:db8::2]/export/big.bin . --provider roce",
		"rpcping nfs put -r --preserve --update --exclude '*.tmp' train nfs1:/export/",
		"rpcping nfs ls -l nfs1:/export",
	},
	Role:  cli.Connects,
	Setup: setup,

	Subcommands: []*cli.Command{nfsserve.Command},
}

// A verb is the first argument of the command.
type verb struct {
	run   func(r *run, ctx context.Context, args []string) error
	flags []string // those of verbFlags that it takes
}

var (
	verbFlags = []string{"recursive", "long", "parents", "preserve", "update", "exclude"}
	copyFlags = []string{"recursive", "preserve", "update", "exclude"}

	verbs = map[string]verb{
		"put":   {(*run).put, copyFlags},
		"get":   {(*run).get, copyFlags},
		"ls":    {(*run).ls, []string{"long"}},
		"rm":    {(*run).rm, []string{"recursive"}},
		"mkdir": {(*run).mkdir, []string{"parents"}},
		"df":    {(*run).df, nil},
	}
)

// A run is one run of the command.
type run struct {
	*session
	options       treecopy.Options
	long, parents bool
}

func setup(flags *cli.Flags) cli.RunFunc {
	r := new(run)
	flags.BoolVarP(&r.options.Recursive, "recursive", "r", false, "put, get, rm: take a directory and all that is in it")
	flags.BoolVarP(&r.long, "long", "l", false, "ls: show modes, owners, sizes, times and the targets of links")
	flags.BoolVarP(&r.parents, "parents", "p", false, "mkdir: make the parents too, and accept a directory that exists")
	flags.BoolVar(&r.options.Preserve, "preserve", false, "put, get: keep owners, modes, times, hard links, special files and extended attributes")
	flags.BoolVar(&r.options.Update, "update", false, "put, get: skip a file that is there already, with that size and no older")
	flags.Func("exclude", "put, get: leave out what matches `PATTERN`, such as '*.tmp' or /logs/; may be repeated", r.options.Exclude.Add)
	flags.BoolVar(&r.options.IgnoreMtime, "ignore-mtime", false, "put, get: keep a file whose modification time changes meanwhile")
	newSession := declareSessionFlags(flags)

	return func(ctx context.Context, e *cli.Env, args []string) (err error) {
		const choices = "put, get, ls, rm, mkdir, df or serve"
		if len(args) == 0 {
			return cli.Usagef("missing %s", choices)
		}
		v, ok := verbs[args[0]]
		if !ok {
			return cli.Usagef("nfs takes %s, not %q", choices, args[0])
		}
		for _, name := range verbFlags {
			if flags.Given(name) && !slices.Contains(v.flags, name) {
				return cli.Usagef("--%s is not for %s", name, args[0])
			}
		}
		if r.session, err = newSession(e); err != nil {
			return err
		}
		if e.TraceFile != "" && e.Slow == 0 { // The whole command is then one trace.
			var span trace.Span
			ctx, span = e.Tracing.TracerProvider.Tracer("github.com/xprtrdma/xprtrdma/cmd/rpcping").Start(ctx, "nfs "+args[0])
			defer func() {
				if len(r.clients) > 0 { // After bad usage nothing may be written to the file.
					span.End()
				}
			}()
		}
		return v.run(r, ctx, args[1:])
	}
}

// each connects, and does work for each file that args name. A failure costs only that file.
func (r *run) each(ctx context.Context, args []string, work func(remote) error) error {
	if len(args) == 0 {
		return cli.Usagef("missing ADDR:/EXPORT/NAME")
	}
	remotes, err := r.parse(args...)
	if err != nil {
		return err
	}
	return r.do(ctx, func() (err error) {
		for _, file := range remotes {
			switch failure := work(file); {
			case ctx.Err() != nil:
				return ctx.Err()
			case failure != nil && len(r.clients) == 0: // The server cannot be reached.
				return file.failed(failure)
			case failure != nil:
				r.Warnf("%v", r.Explain(file.failed(failure)))
				err = cli.ErrReported
			}
		}
		return err
	})
}

func (r *run) rm(ctx context.Context, args []string) error {
	return r.each(ctx, args, func(file remote) error {
		if file.path = strings.TrimRight(file.path, "/"); file.namesDirectory() {
			return errors.New("rm takes no path that ends in . or .., and not the server's root")
		}
		m, name, err := r.mountParent(ctx, file)
		if err != nil {
			return err
		}
		switch info, err := m.Lstat(ctx, name); {
		case err != nil:
			return err
		case !info.IsDir():
			return m.Remove(ctx, name)
		case !r.options.Recursive:
			return errors.New("is a directory; -r removes one")
		}
		return m.RemoveAll(ctx, name)
	})
}

func (r *run) mkdir(ctx context.Context, args []string) error {
	return r.each(ctx, args, func(dir remote) error {
		if !r.parents {
			m, name, err := r.mountParent(ctx, dir)
			if err != nil {
				return err
			}
			return m.Mkdir(ctx, name, 0o777)
		}
		// Only a directory that exists can be mounted.
		top, below := dir.path, "."
		for {
			m, err := r.mount(ctx, top)
			if err == nil {
				return m.MkdirAll(ctx, below, 0o777)
			}
			var name string
			if top, name = split(top); name == "" || !errors.Is(err, fs.ErrNotExist) {
				return err
			}
			below = name + "/" + below
		}
	})
}

// A spaceEntry is a line of df.
type spaceEntry struct {
	Name      string `json:"name"`
	Total     uint64 `json:"total"`
	Free      uint64 `json:"free"`
	Available uint64 `json:"available"`
	Files     uint64 `json:"files"`
	FreeFiles uint64 `json:"free_files"`
}

func (r *run) df(ctx context.Context, args []string) error {
	const row = "%10s %10s %10s %5s %12v  %s\n"
	return r.each(ctx, args, func(file remote) error {
		m, name, err := r.mountNearest(ctx, file)
		if err != nil {
			return err
		}
		s, err := m.Space(ctx, name)
		if err != nil {
			return err
		}
		if r.result.Space == nil {
			r.Printf(row, "size", "used", "available", "use", "free files", "path")
		}
		shown := terminal.Safe(file.shown)
		r.result.Space = append(r.result.Space, spaceEntry{shown, s.Total, s.Free, s.Available, s.Files, s.FreeFiles})
		used := s.Total - min(s.Free, s.Total)
		share := math.Ceil(100 * units.Ratio(used, float64(used)+float64(s.Available))) // as df has it
		r.Printf(row, units.Bytes(float64(s.Total)), units.Bytes(float64(used)), units.Bytes(float64(s.Available)), fmt.Sprintf("%.0f%%", share), s.FreeFiles, shown)
		return nil
	})
}
