// Package nfsserve is 'rpcping nfs serve', which exports a directory.
package nfsserve

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/service"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/terminal"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
)

// Command is 'rpcping nfs serve'.
var Command = &cli.Command{
	Name:    "serve",
	Summary: "Export a directory by NFS over RDMA and TCP",
	Usage:   []string{"DIR [--listen URL]... [--allow LIST] [--read-only]"},
	About: `
Exports DIR as /, by NFS versions 3 and 4.1. The port is 20049 for rdma:// and
2049 for tcp://. Linux mounts version 4.1 with only an rdma:// listener. For
version 3 it also needs a tcp:// listener, which has MOUNT, and --rpcbind.

Any program on a client can claim to be any user, so a listener that is not on
loopback needs --allow or --allow-file. Run by root, the server gives each
caller that user's access, and root's calls nobody's. Run by another user, it
does everything as that user.`,
	Examples: []string{
		"rpcping nfs serve .",
		"rpcping nfs serve /srv/data --listen rdma://192.0.2.1 --allow 192.0.2.0/24",
		"rpcping nfs serve /srv/data --listen rdma:// --listen tcp://0.0.0.0 --rpcbind --allow-file clients.txt --read-only",
	},
	Role:    cli.Listens,
	Metrics: true,
	Reloads: true,
	Setup:   setup,
}

// maxIO is the most that a READ or a WRITE of the server's carries.
const maxIO = 1 << 20

// everyone is the server's own list, since the service has admitted each client already.
var everyone = []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0")}

func setup(fs *cli.Flags) cli.RunFunc {
	cfg, dirCfg := nfsd.Config{Allow: everyone}, nfsd.DirConfig{}
	flags := service.DeclareFlags(fs, "rdma://127.0.0.1", "tcp://127.0.0.1")
	kerberos := cli.DeclareKerberos(fs, cli.Listens)
	fs.BoolVar(&cfg.ReadOnly, "read-only", false, "refuse every change")
	fs.BoolVar(&cfg.NoRootSquash, "no-root-squash", false, "let a client's root be root, and not nobody")
	fs.StringVar(&dirCfg.StateDir, "state", "", "keep what must outlast a restart in `DIR` (default: under the user's state directory)")

	return func(ctx context.Context, e *cli.Env, args []string) (err error) {
		if err := cli.WantArgs(args, "DIR"); err != nil {
			return err
		}
		if need := maxIO + cli.HeaderRoom; *flags.Limits.MaxMessage < need {
			return cli.Usagef("--max-message must be at least %s, to hold a READ or a WRITE", units.ExactSize(need))
		}
		s, err := flags.Service(ctx, e)
		if err != nil {
			return err
		}
		cfg.Security = kerberos.Service
		if cfg.Kerberos, err = kerberos.Acceptor(); err != nil {
			return err
		}
		dir, err := nfsd.OpenDir(args[0], &dirCfg)
		if err != nil {
			return fmt.Errorf("cannot export %s: %w", args[0], err)
		}
		defer func() { err = errors.Join(err, dir.Close()) }()
		cfg.Telemetry = e.Telemetry
		server, err := nfsd.New(dir, &cfg)
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, server.Close()) }()

		open := func(ctx context.Context) error {
			if err := s.Open(ctx, server); err != nil {
				return err
			}
			var lines strings.Builder
			for _, l := range s.Listeners {
				fmt.Fprintf(&lines, "serving %s on %s over %s\n", terminal.Safe(args[0]), l.Endpoint, l.Over())
			}
			e.Printf("%s", &lines)
			e.AnnounceMetrics(nil)
			return nil
		}
		return s.Daemon(ctx, open, s.Run)
	}
}
