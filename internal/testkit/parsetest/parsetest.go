// Package parsetest checks a parser of what people type against a table.
package parsetest

import "testing"

// Check checks that parse gives each key of good its value, and refuses each of bad.
func Check[T comparable](t *testing.T, parse func(string) (T, error), good map[string]T, bad ...string) {
	t.Helper()
	for s, want := range good {
		if got, err := parse(s); err != nil || got != want {
			t.Errorf("%q: got %v, %v; want %v", s, got, err, want)
		}
	}
	for _, s := range bad {
		if got, err := parse(s); err == nil {
			t.Errorf("%q was taken as %v", s, got)
		}
	}
}
