package main

import (
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A flagSet takes flags anywhere among the arguments, and values as people
// type them. In a flag's usage, a word in back quotes names its value.
type flagSet struct {
	*flag.FlagSet
	common map[string]bool // the flags that adopt added
	after  []func()
}

func newFlagSet() *flagSet {
	return &flagSet{FlagSet: flag.NewFlagSet("rpcping", flag.ContinueOnError), common: map[string]bool{}}
}

// A parsed is a flag.Value made from a parser.
type parsed[T any] struct {
	p      *T
	parse  func(string) (T, error)
	format func(T) string
}

func (v parsed[T]) String() string { return v.format(*v.p) }

func (v parsed[T]) Set(s string) error {
	x, err := v.parse(s)
	if err == nil {
		*v.p = x
	}
	return err
}

// count declares a whole number from lo to hi. The default need not be in that range.
func (fs *flagSet) count(name string, def, lo, hi int, usage string) *int {
	fs.Var(parsed[int]{&def, within(parseCount, lo, hi, strconv.Itoa), strconv.Itoa}, name, usage)
	return &def
}

// size declares a number of bytes from lo to hi.
func (fs *flagSet) size(name string, def, lo, hi int, usage string) *int {
	fs.Var(parsed[int]{&def, within(parseSize, lo, hi, exactSize), exactSize}, name, usage)
	return &def
}

// duration declares a time of at least lo.
func (fs *flagSet) duration(name string, def, lo time.Duration, usage string) *time.Duration {
	format := time.Duration.String
	fs.Var(parsed[time.Duration]{&def, within(parseDuration, lo, maxDuration, format), format}, name, usage)
	return &def
}

// choice declares one of a few words.
func (fs *flagSet) choice(name, def string, choices []string, usage string) *string {
	parse := func(s string) (string, error) {
		if s = strings.ToLower(s); !slices.Contains(choices, s) {
			return "", fmt.Errorf("it must be one of %s", strings.Join(choices, ", "))
		}
		return s, nil
	}
	fs.Var(parsed[string]{&def, parse, func(s string) string { return s }}, name, usage)
	return &def
}

// source declares --source.
func (fs *flagSet) source(addr *netip.Addr) {
	fs.Func("source", "connect from this local `IP` address", func(s string) (err error) {
		if *addr, err = netip.ParseAddr(strings.Trim(s, "[]")); err != nil {
			return errors.New("it is not an IP address")
		}
		return nil
	})
}

func within[T ~int | ~int64](parse func(string) (T, error), lo, hi T, format func(T) string) func(string) (T, error) {
	return func(s string) (T, error) {
		switch v, err := parse(s); {
		case err != nil:
			return 0, err
		case v < lo:
			return 0, fmt.Errorf("it must be at least %s", format(lo))
		case v > hi:
			return 0, fmt.Errorf("it must be at most %s", format(hi))
		default:
			return v, nil
		}
	}
}

// given reports whether the flag was on the command line.
func (fs *flagSet) given(name string) bool {
	found := false
	fs.Visit(func(f *flag.Flag) { found = found || f.Name == name })
	return found
}

// adopt adds the flags of common whose names are free. --help lists them apart.
func (fs *flagSet) adopt(common *flagSet) {
	common.VisitAll(func(f *flag.Flag) {
		if fs.Lookup(f.Name) == nil {
			fs.Var(f.Value, f.Name, f.Usage)
			fs.common[f.Name] = true
		}
	})
}

// afterParse has f run once the flags have their values.
func (fs *flagSet) afterParse(f func()) { fs.after = append(fs.after, f) }

// parse sets the flags in args, and returns the other arguments.
func (fs *flagSet) parse(args []string) (operands []string, err error) {
	for len(args) > 0 {
		arg := args[0]
		args = args[1:]
		if arg == "--" {
			operands = append(operands, args...)
			break
		}
		if !isFlag(arg) {
			operands = append(operands, arg)
			continue
		}
		name, value, hasValue := fs.split(arg)
		f := fs.Lookup(name)
		switch {
		case f == nil:
			return nil, fs.unknown(name)
		case hasValue:
		case isSwitch(f):
			value = "true"
		case len(args) == 0 || strings.HasPrefix(args[0], "--"):
			what, _ := flag.UnquoteUsage(f)
			return nil, usagef("%s needs a value: %[1]s %s", dashed(name), what)
		default:
			value, args = args[0], args[1:]
		}
		if err := fs.Set(name, value); err != nil {
			if isSwitch(f) {
				return nil, usagef("%s takes no value", dashed(name))
			}
			return nil, usagef("%s %q: %v", dashed(name), value, err)
		}
	}
	for _, f := range fs.after {
		f()
	}
	return operands, nil
}

// split takes apart --name=value, and ping's -c5.
func (fs *flagSet) split(arg string) (name, value string, hasValue bool) {
	name, value, hasValue = strings.Cut(strings.TrimPrefix(arg[1:], "-"), "=")
	if len(name) > 1 && !hasValue && arg[1] != '-' && strings.Contains("0123456789.", name[1:2]) {
		if f := fs.Lookup(name[:1]); f != nil && !isSwitch(f) {
			return name[:1], name[1:], true
		}
	}
	return name, value, hasValue
}

func (fs *flagSet) unknown(name string) error {
	switch name {
	case "h", "help", "?":
		return errHelp
	case "V", "version":
		return errVersion
	}
	var names []string
	fs.VisitAll(func(f *flag.Flag) { names = append(names, dashed(f.Name)) })
	hint := ""
	if len(name) > 2 {
		hint = suggest(dashed(name), names)
	}
	return usagef("unknown flag %s%s", dashed(name), hint)
}

// firstOperand returns the index of the first argument that is neither a flag
// nor the value of one, or -1.
func (fs *flagSet) firstOperand(args []string) int {
	for i := 0; i < len(args) && args[i] != "--"; i++ {
		if !isFlag(args[i]) {
			return i
		}
		name, _, hasValue := fs.split(args[i])
		if f := fs.Lookup(name); f != nil && !hasValue && !isSwitch(f) {
			i++
		}
	}
	return -1
}

func isFlag(arg string) bool { return len(arg) > 1 && arg[0] == '-' }

func isSwitch(f *flag.Flag) bool {
	b, ok := f.Value.(interface{ IsBoolFlag() bool })
	return ok && b.IsBoolFlag()
}

func dashed(name string) string {
	if len(name) == 1 {
		return "-" + name
	}
	return "--" + name
}
