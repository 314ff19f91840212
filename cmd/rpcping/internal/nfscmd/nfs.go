// Package nfscmd is 'rpcping nfs', which copies, lists and removes the files of an
// NFS server.
package nfscmd

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"net"
	"os/signal"
	"path"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/nfsserve"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/terminal"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/internal/reserved"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

// Command is 'rpcping nfs'.
var Command = &cli.Command{
	Name:    "nfs",
	Summary: "Copy and list files on an NFS server: nfs put, get, ls",
	Usage:   []string{"put [-r] FILE ADDR:/EXPORT/NAME", "get [-r] ADDR:/EXPORT/NAME FILE", "ls [-l] ADDR:/DIR"},
	About: `
Speaks NFS version 3 or 4.1 over RDMA. Version 3's MOUNT goes over TCP.

put writes to NAME itself, and commits the data before it reports success. get
gives FILE its name only once it is whole. A destination that ends in / takes
the source's name, and a FILE of - is standard input or output.

With -r, a destination that does not exist becomes the copy of the directory.
One that exists gets the copy inside it.`,
	Examples: []string{
		"rpcping nfs put big.bin nfs1:/export/big.bin --trace put.json",
		"rpcping nfs get nfs://[2001:db8::2]/export/big.bin . --provider roce",
		"rpcping nfs get -r nfs1:/export/train train --vers 4.1",
		"rpcping nfs ls -l nfs1:/export",
	},
	Role:  cli.Connects,
	Setup: setupNFS,

	Subcommands: []*cli.Command{nfsserve.Command},
}

// An nfsRun is one run of an nfs command.
type nfsRun struct {
	*cli.Env
	config                       nfs.Config
	recursive, long, ignoreMtime bool

	local, remote string // as typed, and then with the file's name added
	addr, path    string // the remote's server, and its path there
	host          string // the address that answered

	fsys    *nfs.FS // once it is mounted
	mounted time.Time

	bytes, rewritten, files atomic.Int64
	entries                 []listedEntry // for ls --json
}

func setupNFS(flags *cli.Flags) cli.RunFunc {
	r := new(nfsRun)
	flags.BoolVarP(&r.recursive, "recursive", "r", false, "put, get: copy a directory and all that is in it")
	flags.BoolVarP(&r.long, "long", "l", false, "ls: show modes, owners, sizes, times and the targets of links")
	flags.BoolVar(&r.config.TCP, "tcp", false, "use TCP, by default to port 2049, in place of RDMA")
	flags.BoolVar(&r.ignoreMtime, "ignore-mtime", false, "get: keep a file whose modification time changes meanwhile")
	version := flags.Choice("vers", "", []string{"3", "4.1"}, "the `VERSION` of NFS: 3 or 4.1 (default: 3, and 4.1 if the server has no 3)")
	mountPort := cli.MountPortFlag(flags)
	size := flags.Size("size", 0, 1, 1<<20, "the most `BYTES` in a READ or WRITE (default: as the server prefers)")
	depth := flags.Count("depth", 0, 1, 256, "keep `N` calls in flight (default: 4 MiB of them, from 4 to 32)")
	uid := flags.Count("uid", 0, 0, math.MaxInt32, "call as user `N` (default: as this process)")
	gid := flags.Count("gid", 0, 0, math.MaxInt32, "call as group `N` alone (default: as this process)")

	return func(ctx context.Context, e *cli.Env, args []string) error {
		r.Env = e
		c := &r.config
		c.Version, c.MountPort, c.BlockSize, c.Depth = *version, uint16(*mountPort), *size, *depth
		c.Source, c.Timeout, c.Cred, c.Umask = e.ProviderConfig.Source, e.Timeout, nfs.ProcessCred(), new(fs.FileMode)
		if flags.Given("uid") {
			c.Cred.UID = uint32(*uid)
		}
		if flags.Given("gid") {
			c.Cred.GID, c.Cred.GIDs = uint32(*gid), nil
		}
		if c.TCP && flags.Given("provider") {
			return cli.Usagef("--tcp uses no RDMA, and so no --provider")
		}
		// A terminal that goes away interrupts a copy as Ctrl-C does, except under nohup.
		if !signal.Ignored(syscall.SIGHUP) {
			var stop context.CancelFunc
			ctx, stop = signal.NotifyContext(ctx, syscall.SIGHUP)
			defer stop()
		}
		return r.dispatch(ctx, args)
	}
}

func (r *nfsRun) dispatch(ctx context.Context, args []string) error {
	switch {
	case len(args) == 0:
		return cli.Usagef("missing put, get or ls")
	case !slices.Contains([]string{"put", "get", "ls"}, args[0]):
		return cli.Usagef("nfs takes put, get or ls, not %q", args[0])
	case args[0] == "ls" && r.recursive:
		return cli.Usagef("-r is for put and get")
	case args[0] == "ls":
		return r.ls(ctx, args[1:])
	case r.long:
		return cli.Usagef("-l is for ls")
	case args[0] == "put":
		return r.put(ctx, args[1:])
	}
	return r.get(ctx, args[1:])
}

func (r *nfsRun) parseRemote() (err error) {
	port := address.RDMAPort
	if r.config.TCP {
		port = address.TCPPort
	}
	r.addr, r.path, err = parseRemote(r.remote, port)
	if _, _, swapped := parseRemote(r.local, port); err != nil && swapped == nil {
		return cli.Usagef("the arguments are the wrong way round: the source comes first")
	}
	return err
}

// A link is a connection to the server, by RDMA or by TCP.
type link struct {
	client interface {
		nfs.Conn
		Stats() xprt.Stats
		Close() error
	}
	provider, description string
}

// A meteredConn counts and times the calls that go through it.
type meteredConn struct {
	nfs.Conn
	cli.Tally
}

func (c *meteredConn) RoundTrip(ctx context.Context, call *xprt.Call) (*xprt.Reply, error) {
	return c.Tally.RoundTrip(ctx, c.Conn, call)
}

func (r *nfsRun) connect(ctx context.Context) (link, error) {
	if !r.config.TCP {
		client, info, err := r.Dial(ctx, r.addr, nil)
		if err != nil {
			return link{}, err
		}
		r.host, r.config.Provider = info.Verbs.RemoteAddr.Addr().String(), info.Verbs.Provider
		return link{client, info.Verbs.Provider.Name(), cli.DescribeProvider(info.Verbs)}, nil
	}
	r.host, _, _ = net.SplitHostPort(r.addr) // parseRemote has made it.
	client, err := xprt.DialTCP(ctx, func(ctx context.Context, addr string) (net.Conn, error) {
		return reserved.Prefer(ctx, r.config.Source, addr)
	}, r.addr, r.ClientConfig())
	if err != nil {
		return link{}, cli.DialError(r.addr, r.Explain(err))
	}
	return link{client, "tcp", "TCP"}, nil
}

// run connects, does the work and reports. summary, if it is not nil, says what
// was copied where.
func (r *nfsRun) run(ctx context.Context, summary func() string, work func() error) error {
	l, err := r.connect(ctx)
	if err != nil {
		return err
	}
	metered := &meteredConn{l.client, cli.NewTally()}
	r.config.Conn = metered
	before := load.Mallocs()
	err = work()
	m := &metered.Result
	m.Mallocs, m.Bytes = load.Mallocs()-before, uint64(r.bytes.Load())
	if r.fsys != nil {
		m.Elapsed = time.Since(r.mounted)
		_ = r.fsys.Close() // Each file that was written has been closed, so this cannot fail.
	}
	_ = l.client.Close() // The calls have ended, so nothing is left to fail.

	if err != nil {
		m.Errors = max(m.Errors, 1)
		if _, local := errors.AsType[localError](err); ctx.Err() != nil && errors.Is(err, context.Canceled) {
			err = errors.New("interrupted")
		} else if !local {
			err = r.Explain(r.remoteError(".", err))
		}
	} else if summary != nil {
		r.summarize(summary(), *m, l)
	}
	return errors.Join(err, r.PrintJSON(struct {
		cli.Report
		Bytes     uint64        `json:"bytes"`
		Rewritten int64         `json:"bytes_rewritten"`
		Files     int64         `json:"files"`
		Entries   []listedEntry `json:"entries,omitzero"`
	}{cli.NewReport(l.provider, *m, l.client.Stats()), m.Bytes, r.rewritten.Load(), r.files.Load(), r.entries}))
}

// A remoteError is about a file on the server, and names it as the user would.
type remoteError struct{ error }

func (e remoteError) Unwrap() error { return e.error }

// remoteError names a file by its path from r.remote, unless err has a name already.
func (r *nfsRun) remoteError(name string, err error) error {
	_, local := errors.AsType[localError](err)
	if _, remote := errors.AsType[remoteError](err); err == nil || local || remote {
		return err
	}
	if name = "/" + name; name == "/." {
		name = ""
	}
	return remoteError{fmt.Errorf("%s%s: %w", r.remote, name, cli.WithoutPath(err))}
}

// mount mounts a directory until the run ends.
func (r *nfsRun) mount(ctx context.Context, dir string) (*nfs.FS, error) {
	defer r.Stderr.ShowProgress(func() string { return "mounting " + terminal.Safe(dir) })()
	fsys, err := nfs.Mount(ctx, (&address.Remote{Host: r.host, Path: dir}).String(), &r.config)
	r.fsys, r.mounted = fsys, time.Now()
	if errors.Is(err, nfs.ErrNoMountPort) {
		err = fmt.Errorf("%w; if you know its port, give --mount-port", cli.WithoutPath(err))
	}
	return fsys, err
}

// mountParent mounts the directory that holds the remote path, and returns the
// path's name in it.
func (r *nfsRun) mountParent(ctx context.Context) (*nfs.FS, string, error) {
	file := path.Clean(r.path)
	fsys, err := r.mount(ctx, path.Dir(file))
	if _, refused := errors.AsType[nfs.Status](err); refused && r.config.Version != "4.1" {
		if exports, _ := nfs.Exports(ctx, (&address.Remote{Host: r.host, Path: "/"}).String(), &r.config); slices.Contains(exports, file) {
			err = fmt.Errorf("that is the export itself; name a file in it, as in %s/NAME", file)
		}
	}
	return fsys, path.Base(file), err
}

// mountNearest mounts the remote path if it is a directory, and returns the name
// ".". If it is anything else, or missing, it does as mountParent does.
func (r *nfsRun) mountNearest(ctx context.Context) (*nfs.FS, string, error) {
	fsys, err := r.mount(ctx, r.path)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return r.mountParent(ctx)
	}
	return fsys, ".", err
}

// showProgress takes the number of bytes to copy, or 0 if it is not known.
func (r *nfsRun) showProgress(size int64) (stop func()) {
	start := time.Now()
	return r.Stderr.ShowProgress(func() string {
		done := float64(r.bytes.Load())
		rate := done / time.Since(start).Seconds()
		switch left := float64(size) - done; {
		case size == 0 || left < 0 || done == 0:
			return fmt.Sprintf("%s, %s/s", units.Bytes(done), units.Bytes(rate))
		case left == 0:
			return fmt.Sprintf("100%% of %s, waiting for the disk", units.Bytes(done))
		default:
			return fmt.Sprintf("%3.0f%% of %s, %s/s, %v left", math.Floor(100*done/float64(size)), units.Bytes(float64(size)),
				units.Bytes(rate), time.Duration(math.Ceil(left/rate))*time.Second)
		}
	})
}

func (r *nfsRun) summarize(what string, m cli.Measurement, l link) {
	amount, notes := units.Plural(m.Bytes, "byte"), ""
	if r.recursive {
		amount = units.Plural(uint64(r.files.Load()), "file") + ", " + amount
	}
	if reconnects := l.client.Stats().Reconnects; reconnects > 0 {
		notes += ", " + units.Plural(reconnects, "reconnect")
	}
	if n := r.rewritten.Load(); n > 0 {
		notes += fmt.Sprintf(", %s written again after the server restarted", units.Bytes(float64(n)))
	}
	r.Printf("%s: %s in %s, %s/s%s, over %s\n", terminal.Safe(what), amount, units.Duration(m.Elapsed),
		units.Bytes(units.Ratio(m.Bytes, m.Elapsed.Seconds())), notes, l.description)
}
