// Rpcping tests, measures, serves and bridges ONC RPC and NFS over RDMA.
//
// With an address it sends NULL calls, as ping sends echoes. Its other
// commands serve and load a test program, serve and copy files by NFS, bridge RDMA
// and TCP, explain traces and check a host. "rpcping --help" lists them.
package main

import (
	"context"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/bench"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/bridge"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/demo"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/doctor"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/nfscmd"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/ping"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/rping"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/serve"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/tracecmd"
)

// version can be set with -ldflags "-X main.version=v1.2.3".
var version string

// commands are in the order in which a new user meets them.
var commands = []*cli.Command{
	demo.Command,
	doctor.Command,
	nfscmd.Command,
	serve.Command,
	bench.Command,
	tracecmd.Command,
	bridge.Command,
	rping.Command,
	cli.Completion,
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // so that a second Ctrl-C kills the process
	os.Exit(run(ctx, os.Args[1:], os.Stdout, os.Stderr))
}

// run is the whole program. Cancelling ctx is Ctrl-C.
func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	program := cli.Program{Version: version, Default: ping.Command, Commands: commands}
	return program.Run(ctx, args, stdout, stderr)
}
