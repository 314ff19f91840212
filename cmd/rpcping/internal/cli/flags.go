package cli

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
)

// A Flags is one command's flags. It adds to pflag the kinds of value that
// people type in many ways. In a flag's usage, a word in back quotes names its
// value. A name such as "count,c" gives a flag of those kinds a letter too.
type Flags struct {
	*pflag.FlagSet
	common  map[string]bool     // the flags that adopt added
	choices map[string][]string // for shell completion, by flag
	after   []func()
}

func newFlagSet() *Flags {
	return &Flags{
		FlagSet: pflag.NewFlagSet("rpcping", pflag.ContinueOnError),
		common:  map[string]bool{},
		choices: map[string][]string{},
	}
}

func (fs *Flags) value(v pflag.Value, name, usage string) {
	name, letter, _ := strings.Cut(name, ",")
	fs.VarP(v, name, letter, usage)
}

// A parsed is a pflag.Value made from a parser.
type parsed[T any] struct {
	p      *T
	parse  func(string) (T, error)
	format func(T) string
}

func (v parsed[T]) String() string { return v.format(*v.p) }

func (v parsed[T]) Type() string { return "VALUE" }

func (v parsed[T]) Set(s string) error {
	x, err := v.parse(s)
	if err == nil {
		*v.p = x
	}
	return err
}

// Count declares a whole number from lo to hi. The default need not be in that range.
func (fs *Flags) Count(name string, def, lo, hi int, usage string) *int {
	fs.value(parsed[int]{&def, within(units.ParseCount, lo, hi, strconv.Itoa), strconv.Itoa}, name, usage)
	return &def
}

// Size declares a number of bytes from lo to hi.
func (fs *Flags) Size(name string, def, lo, hi int, usage string) *int {
	fs.value(parsed[int]{&def, within(units.ParseSize, lo, hi, units.ExactSize), units.ExactSize}, name, usage)
	return &def
}

// Duration declares a time of at least lo.
func (fs *Flags) Duration(name string, def, lo time.Duration, usage string) *time.Duration {
	format := time.Duration.String
	fs.value(parsed[time.Duration]{&def, within(units.ParseDuration, lo, units.MaxDuration, format), format}, name, usage)
	return &def
}

// Choice declares one of a few words.
func (fs *Flags) Choice(name, def string, choices []string, usage string) *string {
	parse := func(s string) (string, error) {
		if s = strings.ToLower(s); !slices.Contains(choices, s) {
			return "", fmt.Errorf("it must be one of %s", strings.Join(choices, ", "))
		}
		return s, nil
	}
	fs.choices[name] = choices
	fs.value(parsed[string]{&def, parse, func(s string) string { return s }}, name, usage)
	return &def
}

// Program declares an RPC program, which is NFS by default.
func (fs *Flags) Program(name, usage string) *uint32 {
	number := uint32(NFSProgram)
	fs.value(parsed[uint32]{&number, ParseProgram, ProgramName}, name, usage)
	return &number
}

// Source declares --source.
func (fs *Flags) Source(addr *netip.Addr) {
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

// Given reports whether the flag was on the command line.
func (fs *Flags) Given(name string) bool { return fs.Changed(name) }

// adopt takes the flags of common whose names are free. --help lists them apart.
func (fs *Flags) adopt(common *Flags) {
	common.VisitAll(func(f *pflag.Flag) {
		if fs.Lookup(f.Name) == nil {
			fs.AddFlag(f)
			fs.common[f.Name] = true
		}
	})
	maps.Copy(fs.choices, common.choices)
}

// afterParse has f run once the flags have their values.
func (fs *Flags) afterParse(f func()) { fs.after = append(fs.after, f) }

// dashed is a flag's name as messages give it: its letter, if it has one.
func dashed(f *pflag.Flag) string {
	if f.Shorthand != "" {
		return "-" + f.Shorthand
	}
	return "--" + f.Name
}

// MountPortFlag declares --mount-port.
func MountPortFlag(fs *Flags) *int {
	return fs.Count("mount-port", 0, 1, 65535, "the TCP `PORT` of MOUNT (default: ask rpcbind)")
}
