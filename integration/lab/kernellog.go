//go:build linux

package lab

import (
	"regexp"
	"slices"
	"strings"
	"testing"
)

// KernelLog returns what the kernel has logged since the test got the guest.
func (g *Guest) KernelLog(t testing.TB) string {
	t.Helper()
	log := g.Run(t, "dmesg")
	if _, since, ok := cutLast(log, g.mark); ok {
		log = since
	}
	return strings.TrimSpace(log)
}

// AllowWarning lets the test pass although the kernel logs a warning whose
// trace names all of functions. It is for faults of Linux's that no peer can avoid.
func (g *Guest) AllowWarning(functions ...string) { g.known = append(g.known, functions) }

var (
	kernelTrouble = regexp.MustCompile(`BUG:|WARNING:|Oops|Call Trace:`)
	kernelWarning = regexp.MustCompile(`(?s)WARNING: CPU:.*?---\[ end trace`)
)

// inTrouble reports whether log holds a bug, or a warning that is not known.
func inTrouble(log string, known [][]string) bool {
	return kernelTrouble.MatchString(kernelWarning.ReplaceAllStringFunc(log, func(warning string) string {
		missing := func(function string) bool { return !strings.Contains(warning, " "+function+"+") }
		for _, functions := range known {
			if !slices.ContainsFunc(functions, missing) {
				return ""
			}
		}
		return warning
	}))
}
