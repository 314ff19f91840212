// Package cli is what rpcping's commands share: the command line, the common flags,
// the provider and telemetry that those ask for, the wording of errors, and the
// report of --json.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime/debug"
	"strings"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/terminal"
)

// The exit statuses.
const (
	ExitOK     = 0
	ExitFailed = 1
	ExitUsage  = 2
)

// A Program is a set of commands.
type Program struct {
	// Version is the release. If it is empty, the build's own record is used.
	Version string

	// Default runs when the first argument is not the name of one of Commands.
	Default  *Command
	Commands []*Command
}

// Run runs the command that args name, and returns the exit status. Cancelling
// ctx is Ctrl-C.
func (p *Program) Run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	e := &Env{program: p, Stdout: terminal.New(stdout), Stderr: terminal.New(stderr)}
	e.Stdout.Status = e.Stderr
	root := commandTree(e)
	root.SetArgs(append([]string{}, args...)) // Given nil, cobra would read os.Args.
	cmd, err := root.ExecuteContextC(ctx)
	e.Stderr.SetStatus("")
	if werr := e.Stdout.Failure(); werr != nil {
		err = errors.Join(err, fmt.Errorf("cannot write the output: %w", werr))
	}

	var usage usageError
	switch {
	case err == nil:
		return ExitOK
	case errors.As(err, &usage):
		e.Warnf("%v", err)
		e.Stderr.Printf("Try '%s --help'.\n", strings.TrimSuffix(cmd.CommandPath(), " "+p.Default.Name))
		return ExitUsage
	case err == ErrReported:
	case ctx.Err() != nil && errors.Is(err, context.Canceled):
		e.Warnf("interrupted")
	default:
		e.Warnf("%v", err)
	}
	return ExitFailed
}

// ErrReported ends a command with status 1 and no further message.
var ErrReported = errors.New("failed")

// A usageError ends a command with status 2.
type usageError struct{ error }

// Usagef returns an error that ends the command with status 2.
func Usagef(format string, a ...any) error { return usageError{fmt.Errorf(format, a...)} }

// Version returns the program's release, or "(devel)".
func (e *Env) Version() string {
	if e.program.Version != "" {
		return e.program.Version
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
