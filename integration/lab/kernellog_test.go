//go:build lab

package lab

import "testing"

func TestInTrouble(t *testing.T) {
	warning := func(function, caller string) string {
		return "WARNING: CPU: 0 PID: 1 at a.c:1 " + function + "+0x1/0x2\nCall Trace:\n " + caller + "+0x1/0x2\n---[ end trace 0 ]---\n"
	}
	known := warning("destroy", "free")
	for log, want := range map[string]bool{
		"NFSD: starting":                 false,
		known + known:                    false,
		known + "BUG: unable to handle":  true,
		warning("destroy", "free_other"): true,
		warning("other", "free") + known: true,
	} {
		if got := inTrouble(log, [][]string{{"destroy", "free"}}); got != want {
			t.Errorf("got %v for\n%s", got, log)
		}
	}
	if !inTrouble(known, nil) {
		t.Error("a warning passed that no test allowed")
	}
}
