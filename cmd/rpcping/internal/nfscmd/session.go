package nfscmd

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"reflect"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/terminal"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/treecopy"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

const (
	// graceTime outlasts the 90 s for which a server refuses work after a restart.
	graceTime = 3 * time.Minute

	// farewellTime is how long an interrupted command waits for changes that it has sent.
	farewellTime = 5 * time.Second
)

// A remote is an argument that names a file on the server.
type remote struct {
	path  string
	shown string // as typed, without a URL's options
}

// namesDirectory reports whether the path can only be a directory's.
func (f remote) namesDirectory() bool {
	_, name := path.Split(f.path)
	return name == "" || name == "." || name == ".."
}

func (f remote) failed(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", f.shown, cli.WithoutPath(err))
}

// split takes the last name off a path. It does not clean the rest, since only the
// server knows where "link/.." leads.
func split(p string) (dir, name string) {
	dir, name = path.Split(strings.TrimRight(p, "/"))
	return "/" + strings.Trim(dir, "/"), name
}

// A session is a command's mounts of one server, and its report.
type session struct {
	*cli.Env
	config   nfs.Config
	kerberos *cli.Kerberos
	server   address.Remote // without a path

	tally cli.Tally

	mu       sync.Mutex
	clients  []*xprt.Client // all that were dialled
	provider string         // for --json
	over     string         // for people
	mounts   map[string]*treecopy.Mount
	first    *treecopy.Mount // It owns the connection that later ones use.
	mounted  time.Time       // when it was made

	waits waits

	// These are for the command to set.
	result  result
	summary string // what was copied where
}

// A result is the object that --json prints.
type result struct {
	cli.Report
	Bytes     int64         `json:"bytes"`
	Rewritten int64         `json:"bytes_rewritten"`
	Files     int64         `json:"files"`
	Entries   []listedEntry `json:"entries,omitzero"`
	Space     []spaceEntry  `json:"space,omitzero"`
}

// declareSessionFlags adds the flags that say how to mount, and returns what makes a
// session once they are parsed.
func declareSessionFlags(flags *cli.Flags) func(*cli.Env) (*session, error) {
	s := &session{tally: cli.NewTally(), mounts: map[string]*treecopy.Mount{}}
	s.kerberos = cli.DeclareKerberos(flags, cli.Connects)
	c := &s.config
	c.Cred, c.Umask = nfs.ProcessCred(), &treecopy.Umask
	flags.BoolVar(&c.TCP, "tcp", false, "use TCP, by default to port 2049, in place of RDMA")
	flags.Func("vers", "the `VERSION` of NFS: 3, 4.1 or 4.2 (default: the latest that the server has)", func(text string) (err error) {
		c.Version, err = address.Version(text)
		return err
	})
	flags.Func("uid", "call as user `N` (default: as this process)", func(text string) (err error) {
		c.Cred.UID, err = address.ID(text)
		return err
	})
	flags.Func("gid", "call as group `N` alone (default: as this process)", func(text string) (err error) {
		c.Cred.GIDs = nil
		c.Cred.GID, err = address.ID(text)
		return err
	})
	mountPort := cli.MountPortFlag(flags)
	size := flags.Size("size", 0, 1, 1<<20, "the most `BYTES` in a READ or WRITE (default: as the server prefers)")
	depth := flags.Count("depth", 0, 1, 256, "keep `N` calls in flight (default: 4 MiB of them, from 4 to 32)")

	return func(e *cli.Env) (*session, error) {
		if c.TCP && flags.Given("provider") {
			return nil, cli.Usagef("--tcp uses no RDMA, and so no --provider")
		}
		s.Env, s.waits.warnf = e, e.Warnf
		c.TraceNames = e.TraceFile != ""
		c.Wrap, c.Waiting, c.Security = s.wrap, s.waits.note, s.kerberos.Service
		c.MountPort, c.BlockSize, c.Depth = uint16(*mountPort), *size, *depth
		c.Source, c.Timeout = e.ProviderConfig.Source, e.Timeout
		if !flags.Given("timeout") {
			c.Timeout = graceTime // A call that gets no answer still ends sooner: see meteredConn.
		}
		return s, nil
	}
}

// parse takes arguments that name files on one server.
func (s *session) parse(args ...string) (files []remote, err error) {
	for i, arg := range args {
		r, err := address.ParseRemote(arg)
		if err != nil {
			return nil, cli.Usagef("%q: %w", arg, err)
		}
		shown := arg
		if strings.HasPrefix(strings.ToLower(arg), "nfs://") {
			shown, _, _ = strings.Cut(arg, "?")
		}
		files = append(files, remote{r.Path, shown})
		if r.Path = ""; r.Proto == "" && s.config.TCP {
			r.Proto = "tcp"
		}
		if i > 0 && r.String() != s.server.String() {
			return nil, cli.Usagef("%q and %q differ in their server or its options", args[0], arg)
		}
		s.server = r
	}
	return files, s.configure()
}

// configure completes the settings, now that the URL's options are known.
func (s *session) configure() (err error) {
	c, r := &s.config, &s.server
	c.Kerberos = namedInitiator{s.kerberos.Initiator(), "nfs@" + r.Host}
	switch {
	case r.XprtSec == "none" && s.ClientTLS != nil:
		return cli.Usagef("the flags ask for TLS, and xprtsec=none for none")
	case r.XprtSec == "tls" || r.XprtSec == "mtls":
		s.ClientTLS = cmp.Or(s.ClientTLS, new(tls.Config))
	}
	c.TLS, c.Transport = s.ClientTLSFor(r.Addr()), *s.ClientConfig()
	c.Transport.Reconnects = 0                                            // The default is for ever, unless there are other addresses to go to.
	if r.Proto == "tcp" || r.Sources != nil && s.ProviderName == "auto" { // Each source gets a provider of its own.
		return nil
	}
	settings := s.ProviderConfig
	settings.TLS = c.TLS
	c.Provider, err = provider.New(s.ProviderName, &settings)
	return err
}

// A namedInitiator asks for tickets to the server as the user has named it, although
// later mounts are given its address.
type namedInitiator struct {
	gss.Initiator
	target string
}

func (i namedInitiator) Initiate(ctx context.Context, _ string) ([]byte, func(gss.Answer) (gss.Context, error), error) {
	return i.Initiator.Initiate(ctx, i.target)
}

// A meteredConn counts and times the calls that go through it, and gives each --timeout.
type meteredConn struct {
	*xprt.Client
	session *session
}

func (c meteredConn) RoundTrip(ctx context.Context, call *xprt.Call) (*xprt.Reply, error) {
	if limit := time.Now().Add(c.session.Timeout); call.Deadline.IsZero() || call.Deadline.After(limit) {
		defer func(own time.Time) { call.Deadline = own }(call.Deadline)
		call.Deadline = limit
	}
	return c.session.tally.RoundTrip(ctx, c.Client, call)
}

// wrap is called for each client that a mount dials, while s.mu is held.
func (s *session) wrap(client *xprt.Client) nfs.Conn {
	s.clients = append(s.clients, client)
	if conns := client.Conns(); len(conns) > 0 && conns[0].Verbs.Provider != nil {
		s.provider, s.over = conns[0].Verbs.Provider.Name(), cli.DescribeProvider(conns[0].Verbs)
	} else if s.server.Proto == "tcp" {
		s.provider, s.over = "tcp", "TCP"
	}
	return meteredConn{client, s}
}

// do does the work, unmounts and reports.
func (s *session) do(ctx context.Context, work func() error) error {
	before := load.Mallocs()
	err := work()
	if len(s.clients) == 0 {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		return s.Explain(err)
	}
	m := &s.tally.Result
	m.Mallocs, m.Bytes = load.Mallocs()-before, uint64(s.result.Bytes)
	if s.first != nil {
		m.Elapsed = time.Since(s.mounted)
	}
	s.unmount(ctx)

	if err != nil {
		m.Errors = max(m.Errors, 1)
	} else if s.summary != "" {
		s.summarize(*m)
	}
	s.result.Report = cli.NewReport(s.provider, *m, s.stats())
	return cmp.Or(s.PrintJSON(s.result), s.Explain(err))
}

// unmount reports nothing: a file that was not closed, or a change whose outcome is not
// known, has failed the work already.
func (s *session) unmount(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), farewellTime)
	defer cancel()
	for _, m := range s.mounts {
		if s.result.Rewritten += m.Rewritten(); m != s.first {
			_ = m.Unmount(ctx)
		}
	}
	if s.first != nil {
		_ = s.first.Unmount(ctx)
	}
}

// stats adds up the clients' counters.
func (s *session) stats() (sum xprt.Stats) {
	for _, c := range s.clients {
		one := reflect.ValueOf(c.Stats())
		for field, total := range reflect.ValueOf(&sum).Elem().Fields() {
			switch v := one.FieldByIndex(field.Index); {
			case v.CanUint():
				total.SetUint(total.Uint() + v.Uint())
			case v.CanInt():
				total.SetInt(total.Int() + v.Int())
			}
		}
	}
	return sum
}

func (s *session) summarize(m cli.Measurement) {
	notes := ""
	if reconnects := s.stats().Reconnects; reconnects > 0 {
		notes += ", " + units.Plural(reconnects, "reconnect")
	}
	if n := s.result.Rewritten; n > 0 {
		notes += fmt.Sprintf(", %s written again after the server restarted", units.Bytes(float64(n)))
	}
	s.Printf("%s in %s, %s/s%s, over %s\n", terminal.Safe(s.summary), units.Duration(m.Elapsed),
		units.Bytes(units.Ratio(m.Bytes, m.Elapsed.Seconds())), notes, s.over)
}

func (s *session) url(dir string) string {
	r := s.server
	r.Path = dir
	return r.String()
}

// mount mounts a directory until the session ends.
func (s *session) mount(ctx context.Context, dir string) (*treecopy.Mount, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if m := s.mounts[dir]; m != nil {
		return m, nil
	}
	if s.first == nil {
		defer s.Stderr.ShowProgress(func() string { return "mounting " + dir + " of " + s.server.Host })()
	}
	fsys, err := nfs.Mount(ctx, s.url(dir), &s.config)
	if errors.Is(err, nfs.ErrNoMountPort) {
		err = fmt.Errorf("%w; if you know its port, give --mount-port", cli.WithoutPath(err))
	}
	if err != nil {
		return nil, cli.WithTLSHint(cli.WithoutPath(err))
	}
	s.mounts[dir] = &treecopy.Mount{FS: fsys, Below: func(ctx context.Context, name string) (*treecopy.Mount, error) {
		return s.mount(ctx, strings.TrimSuffix(dir, "/")+"/"+name)
	}}
	if s.first == nil {
		s.first, s.mounted = s.mounts[dir], time.Now()
		s.shareConnection()
	}
	return s.mounts[dir], nil
}

// shareConnection makes later mounts use the first one's connection, and so its server.
func (s *session) shareConnection() {
	if s.server.Servers != nil || s.server.Sources != nil {
		return
	}
	client := s.clients[len(s.clients)-1]
	s.config.Conn = meteredConn{client, s}
	s.server.Host = client.RemoteAddr().Addr().Unmap().String()
	s.config.TLS, s.server.XprtSec = nil, "" // The connection has it already.
}

// exports returns what the server's MOUNT lists, if it has one.
func (s *session) exports(ctx context.Context) []string {
	exports, _ := nfs.Exports(ctx, s.url("/"), &s.config) // They only add to what is known.
	return exports
}

// mountParent mounts the directory that holds a file, and returns the file's name in it.
func (s *session) mountParent(ctx context.Context, file remote) (*treecopy.Mount, string, error) {
	dir, name := split(file.path)
	m, err := s.mount(ctx, dir)
	if _, refused := errors.AsType[nfs.Status](err); refused && slices.Contains(s.exports(ctx), path.Clean(file.path)) {
		err = fmt.Errorf("that is the export itself; name a file in it, as in %s/NAME", path.Clean(file.path))
	}
	return m, cmp.Or(name, "."), err
}

// mountNearest mounts a file that is a directory, and returns the name ".". If it is
// anything else, or missing, it does as mountParent does.
func (s *session) mountNearest(ctx context.Context, file remote) (*treecopy.Mount, string, error) {
	m, err := s.mount(ctx, file.path)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return s.mountParent(ctx, file)
	}
	return m, ".", err
}

// waits tells the user why nothing moves while the server asks its clients to wait.
type waits struct {
	warnf func(format string, a ...any)

	mu          sync.Mutex
	began, last time.Time // of the present wait
	told        bool
}

// note is called ahead of each pause. A busy server's delay is mostly short, and worth
// a word only if it lasts. A grace time is long.
func (w *waits) note(cause error) {
	const graceStatus, worthTelling, newWait = nfs.Status(10013), 5 * time.Second, 30 * time.Second
	w.mu.Lock()
	defer w.mu.Unlock()
	now := time.Now()
	if now.Sub(w.last) > newWait {
		w.began, w.told = now, false
	}
	w.last = now
	switch status, _ := errors.AsType[nfs.Status](cause); {
	case w.told:
		return
	case status == graceStatus:
		w.warnf("the server has restarted and is in its grace time, which is usually 90 s; waiting for it")
	case now.Sub(w.began) >= worthTelling:
		w.warnf("the server asks for a delay; waiting for it")
	default:
		return
	}
	w.told = true
}
