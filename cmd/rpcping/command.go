package main

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"strings"
)

// A command is one of rpcping's subcommands. Its file registers it from init.
type command struct {
	name     string
	summary  string   // one line for the list of commands
	usage    []string // the forms of its arguments
	about    string   // paragraphs for --help; one with indented lines is not wrapped
	examples []string // whole command lines
	role     role

	// setup declares the command's own flags, and returns what runs it once
	// they are parsed. It must do nothing else.
	setup func(fs *flagSet) runFunc
}

// A runFunc runs a command on its arguments other than flags. ctx is cancelled
// by Ctrl-C. It closes its clients and servers before it returns, since the
// trace file is closed then.
type runFunc func(ctx context.Context, e *env, args []string) error

// A role says which of the common flags a command takes.
type role int

const (
	offline  role = iota // none
	listens              // --provider, --trace and the transport's settings
	connects             // those, and --source, --json and --timeout
)

// defaultCommand runs when the first argument is not a command's name.
const defaultCommand = "ping"

var commands = map[string]*command{}

func register(c *command) { commands[c.name] = c }

// path is what a user types to run the command.
func (c *command) path() string {
	if c.name == defaultCommand {
		return "rpcping"
	}
	return "rpcping " + c.name
}

// findCommand returns the command that args name, and args without its name.
// Flags may come before the name.
func findCommand(args []string) (*command, []string) {
	ping := commands[defaultCommand]
	fs, _ := ping.flags(new(env))
	i := fs.firstOperand(args)
	if i < 0 {
		return ping, args
	}
	rest := slices.Delete(slices.Clone(args), i, i+1)
	switch name := args[i]; {
	case commands[name] != nil:
		return commands[name], rest
	case name == "help":
		return findCommand(append([]string{"--help"}, rest...))
	case name == "version":
		return ping, []string{"--version"}
	}
	return ping, args
}

func (c *command) flags(e *env) (*flagSet, runFunc) {
	fs := newFlagSet()
	run := c.setup(fs)
	e.declareFlags(fs, c.role)
	return fs, run
}

func (c *command) execute(ctx context.Context, e *env, args []string) error {
	fs, run := c.flags(e)
	operands, err := fs.parse(args)
	switch {
	case err == errHelp:
		c.printHelp(e.stdout, fs)
		return nil
	case err == errVersion:
		e.stdout.printf("rpcping %s (xprtrdma, %s, %s/%s)\n", buildVersion(), runtime.Version(), runtime.GOOS, runtime.GOARCH)
		return nil
	case err != nil:
		return err
	case c.role == offline:
		return run(ctx, e, operands)
	}

	if err := e.start(ctx, operands); err != nil {
		return err
	}
	err = run(ctx, e, operands)
	if _, misused := errors.AsType[usageError](err); misused {
		e.tracing.Abandon() // --trace may have taken another argument for its own
	}
	if closeErr := e.tracing.Close(); closeErr != nil {
		e.warnf("%v", closeErr)
		if err == nil {
			return errReported
		}
	}
	return err
}

// wantArgs checks that there is one argument for each name, such as "ADDR".
func wantArgs(args []string, names ...string) error {
	switch {
	case len(args) < len(names):
		return usagef("missing %s", strings.Join(names[len(args):], " and "))
	case len(args) > len(names):
		return usagef("unexpected argument %q", args[len(names)])
	}
	return nil
}

// addrArg parses arguments that are one address and nothing else.
func addrArg(args []string) (string, error) {
	if err := wantArgs(args, "ADDR"); err != nil {
		return "", err
	}
	return parseAddr(args[0])
}

var (
	errHelp    = errors.New("help was asked for")
	errVersion = errors.New("the version was asked for")
)
