package cli

import (
	"context"
	"errors"
	"os/signal"
	"strings"
	"syscall"

	"github.com/xprtrdma/xprtrdma/internal/address"
)

// A Command is one of rpcping's commands.
type Command struct {
	Name     string
	Summary  string   // one line for the list of commands
	Usage    []string // the forms of its arguments
	About    string   // paragraphs for --help and the man page, at most 80 columns wide
	Examples []string // whole command lines
	Role     role
	Metrics  bool // it takes --metrics, and calls AnnounceMetrics once it is ready

	// Onward says that a command which listens also connects to a server.
	Onward bool

	// Reloads says that the command handles SIGHUP. Otherwise a terminal that goes
	// away interrupts it as Ctrl-C does, except under nohup.
	Reloads bool

	// Setup declares the command's own flags, and returns what runs it once
	// they are parsed. It must do nothing else.
	Setup func(fs *Flags) RunFunc

	// Subcommands are chosen by the first argument, and have flags of their own.
	Subcommands []*Command
}

// A RunFunc runs a command on its arguments other than flags. ctx is cancelled
// by Ctrl-C. It closes its clients and servers before it returns, since the
// trace file is closed then.
type RunFunc func(ctx context.Context, e *Env, args []string) error

// A role says which of the common flags a command takes.
type role int

const (
	Offline  role = iota // none
	Listens              // --provider, --trace and the transport's settings
	Connects             // those, and --source, --json and --timeout
)

func (c *Command) flags(e *Env) (*Flags, RunFunc) {
	fs := newFlagSet()
	run := c.Setup(fs)
	if c.Metrics {
		e.declareMetrics(fs)
	}
	e.declareFlags(fs, c)
	return fs, run
}

// execute runs the command, once its flags are parsed.
func (c *Command) execute(ctx context.Context, e *Env, fs *Flags, run RunFunc, operands []string) error {
	if c.Role == Offline {
		return run(ctx, e, operands)
	}
	if !c.Reloads && !signal.Ignored(syscall.SIGHUP) {
		var stop context.CancelFunc
		ctx, stop = signal.NotifyContext(ctx, syscall.SIGHUP)
		defer stop()
	}
	if err := e.start(ctx, c, fs, operands); err != nil {
		return err
	}
	err := run(ctx, e, operands)
	if _, misused := errors.AsType[usageError](err); misused {
		e.Tracing.Abandon() // --trace may have taken another argument for its own
	}
	if closeErr := e.Tracing.Close(); closeErr != nil {
		e.Warnf("%v", closeErr)
		if err == nil {
			return ErrReported
		}
	}
	return err
}

// WantArgs checks that there is one argument for each name, such as "ADDR".
func WantArgs(args []string, names ...string) error {
	switch {
	case len(args) < len(names):
		return Usagef("missing %s", strings.Join(names[len(args):], " and "))
	case len(args) > len(names):
		return Usagef("unexpected argument %q", args[len(names)])
	}
	return nil
}

// AddrArg parses arguments that are one address and nothing else.
func AddrArg(args []string) (string, error) {
	if err := WantArgs(args, "ADDR"); err != nil {
		return "", err
	}
	addr, err := address.Peer(args[0], address.RDMAPort)
	if err != nil {
		return "", Usagef("%w", err)
	}
	return addr, nil
}

// ParseListenAddr parses the address of an RDMA listener.
func ParseListenAddr(s string) (string, error) {
	addr, err := address.Listen(s, address.RDMAPort)
	if err != nil {
		return "", Usagef("%w", err)
	}
	return addr, nil
}

// CommandNames lists the program's commands other than the default one.
func (e *Env) CommandNames() (names []string) {
	for _, c := range e.program.Commands {
		names = append(names, c.Name)
	}
	return names
}
