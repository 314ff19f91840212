//go:build linux

// Bench measures the library beside other programs and older commits, and prints
// Markdown tables. See README.md.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"os/signal"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"
)

type options struct {
	groups   []group
	base     string // a commit to compare with
	rounds   int
	duration time.Duration
	short    bool
	details  bool
	list     bool
}

func main() {
	log.SetFlags(0)
	log.SetPrefix("bench: ")
	o, err := parseOptions(os.Args[1:])
	if err != nil {
		log.Print(err)
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err = o.run(ctx, os.Stdout)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func parseOptions(args []string) (*options, error) {
	o, rows, columns := new(options), regexp.MustCompile(""), regexp.MustCompile("")
	flags := flag.NewFlagSet("bench", flag.ExitOnError)
	names := flags.String("groups", "transport", "the groups to run, with commas between, or all")
	flags.TextVar(rows, "rows", rows, "run only the rows that match this `regexp`")
	flags.TextVar(columns, "columns", columns, "run only the columns that match this `regexp`, and those that they are multiples of")
	flags.StringVar(&o.base, "base", "", "also measure this `commit`, and print multiples of its figures")
	flags.BoolVar(&o.short, "short", false, "take rough figures: 3 rounds of 0.3 s")
	flags.IntVar(&o.rounds, "rounds", 11, "rounds for each row")
	flags.DurationVar(&o.duration, "duration", time.Second, "the length of a round")
	flags.BoolVar(&o.details, "details", false, "also print spreads, latencies, CPU time and the server's memory")
	flags.BoolVar(&o.list, "list", false, "list the groups, rows and columns, and run nothing")
	_ = flags.Parse(args) // It exits on an error.
	if o.short {
		o.rounds, o.duration = 3, 300*time.Millisecond
		_ = flags.Parse(args) // -rounds and -duration count for more
	}
	switch {
	case flags.NArg() > 0:
		return nil, fmt.Errorf("unexpected argument %q", flags.Arg(0))
	case o.rounds < 1:
		return nil, errors.New("-rounds must be positive")
	case o.duration < 50*time.Millisecond:
		return nil, errors.New("-duration must be 50ms or more")
	}

	all := groups(o.short)
	var known []string
	for _, g := range all {
		known = append(known, g.name)
	}
	wanted := strings.Split(*names, ",")
	for _, name := range wanted {
		if name != "all" && !slices.Contains(known, name) {
			return nil, fmt.Errorf("there is no group %q; there are %s", name, strings.Join(slices.Compact(known), ", "))
		}
	}
	for _, g := range all {
		switch g = g.narrow(rows, columns); {
		case !slices.Contains(wanted, g.name) && !slices.Contains(wanted, "all"):
		case g.script != "", len(g.rows) > 0 && len(g.columns) > 0:
			o.groups = append(o.groups, g)
		}
	}
	if len(o.groups) == 0 {
		return nil, errors.New("-rows and -columns match nothing in those groups; see -list")
	}
	return o, nil
}

// run prints each group's tables as soon as it has been measured.
func (o *options) run(ctx context.Context, w io.Writer) error {
	if o.list {
		o.printList(w)
		return nil
	}
	r, err := newRig(o.base)
	if err != nil {
		return err
	}
	defer r.close()
	var failures []error
	for _, g := range o.groups {
		fmt.Fprintf(w, "## %s\n\n", g.title)
		if g.script != "" {
			failures = append(failures, r.runScript(ctx, w, g.script, o.short))
			continue
		}
		var results []rowResult
		for _, row := range g.rows {
			result, err := o.measure(ctx, r, g, row)
			if ctx.Err() != nil {
				return errors.New("interrupted")
			}
			results, failures = append(results, result), append(failures, err)
		}
		o.printGroup(w, g, results)
	}
	fmt.Fprintf(w, "Measured on %s.\n", describeMachine())
	return errors.Join(failures...)
}

func (o *options) roundsOf(g group) int {
	if g.once {
		return 1
	}
	return o.rounds
}

// measure runs a row. Each round has every contender once, in a shuffled order.
// One that fails is left out from then on. That is no error for the base commit,
// which may lack what the column measures.
func (o *options) measure(ctx context.Context, r *rig, g group, row row) (result rowResult, failures error) {
	var contenders []contender
	for _, c := range g.columns {
		contenders = append(contenders, c)
		if o.base != "" && !c.foreign && c.insteadOfBase == "" {
			c.name, c.atBase = atBase(c.name), true
			contenders = append(contenders, c)
		}
	}
	result = rowResult{}
	for round := range o.roundsOf(g) {
		log.Printf("%s: %s: round %d of %d", g.name, row.name, round+1, o.roundsOf(g))
		rand.Shuffle(len(contenders), func(i, j int) { contenders[i], contenders[j] = contenders[j], contenders[i] })
		contenders = slices.DeleteFunc(contenders, func(c contender) bool {
			s, err := r.measure(ctx, c, row.workload, o.duration)
			switch {
			case err == nil:
				result[c.name] = append(result[c.name], s)
				return false
			case ctx.Err() != nil:
			case c.atBase && !errors.Is(err, errBuild):
				log.Printf("%s is left out: %v", c.name, err)
			default:
				failures = errors.Join(failures, fmt.Errorf("%s: %s: %s: %w", g.name, row.name, c.name, err))
			}
			delete(result, c.name)
			return true
		})
	}
	return result, failures
}

// atBase is the name under which a column is measured at the base commit.
func atBase(column string) string { return column + ", at the base" }

func (o *options) printList(w io.Writer) {
	for _, g := range o.groups {
		fmt.Fprintf(w, "%s: %s", g.name, g.title)
		if runs := len(g.rows) * len(g.columns) * o.rounds; runs > 0 && !g.once {
			fmt.Fprintf(w, " (about %v, and twice that with -base)", (time.Duration(runs) * (o.duration + warmup)).Round(time.Second))
		}
		fmt.Fprintln(w)
		for _, r := range g.rows {
			fmt.Fprintf(w, "  row     %s\n", r.name)
		}
		for _, c := range g.columns {
			fmt.Fprintf(w, "  column  %s\n", c.name)
		}
	}
}
