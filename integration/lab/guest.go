//go:build linux

package lab

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// A Guest is one test's use of a running Linux machine. The machine is shared
// with the tests before and after, so a test undoes what it changes.
type Guest struct {
	Driver   string // rxe or siw
	Device   string // rxe0 or siw0
	Provider string // the pure Go provider that speaks its wire: roce or iwarp

	Addr, Addr6 string // the guest's IP addresses
	Host, Host6 string // the tests' IP addresses on the link to it
	Share       string // the directory that the guest has as /share

	m    *machine
	mark string // where this test's part of the kernel log begins

	// known holds the kernel's own faults that this test may provoke.
	known [][]string
}

// RXE returns the guest with software RoCE, and boots it if it is not
// running. The test fails if the kernel logs a bug or a warning before it ends.
func RXE(t testing.TB) *Guest {
	t.Helper()
	return use(t, rxe)
}

// SIW is like [RXE], for the guest with software iWARP.
func SIW(t testing.TB) *Guest {
	t.Helper()
	return use(t, siw)
}

// Each runs test on both guests side by side, as the subtests rxe and siw.
// They are parallel subtests: they start when the function of t has returned.
// Inside a guest it runs test on that one.
func Each(t *testing.T, test func(t *testing.T, g *Guest)) {
	for _, m := range machines {
		if Inside() && os.Getenv(envInside) != m.driver {
			continue
		}
		t.Run(m.driver, func(t *testing.T) {
			t.Parallel()
			test(t, use(t, m))
		})
	}
}

// Inside reports whether this process runs in a guest, started by [Guest.RunTests].
func Inside() bool { return os.Getenv(envInside) != "" }

func use(t testing.TB, m *machine) *Guest {
	t.Helper()
	if os.Getenv(envScratch) == "" {
		t.Fatal("lab: this package's TestMain must call lab.Main")
	}
	if err := m.boot(); err != nil {
		t.Fatalf("lab: booting the %s guest: %v", m.driver, err)
	}
	g := &Guest{
		Driver: m.driver, Device: m.driver + "0", Provider: m.provider,
		Addr: m.net4 + ".2", Addr6: m.net6 + ":2",
		Host: m.net4 + ".1", Host6: m.net6 + ":1",
		Share: filepath.Join(m.state, "share"),
		m:     m, mark: fmt.Sprintf("lab: test %d begins", nextID()),
	}
	if Inside() {
		g.Share = "/share"
	}
	g.Run(t, "echo %s >/dev/kmsg", Quote(g.mark))
	t.Cleanup(func() {
		switch log := g.KernelLog(t); {
		case inTrouble(log, g.known):
			t.Errorf("the %s guest's kernel is in trouble:\n%s", g.Driver, log)
		case t.Failed() && log != "":
			t.Logf("the %s guest's kernel log:\n%s", g.Driver, log)
		}
	})
	return g
}

// Linux61 reports whether the guest runs the older of the lab's kernels.
func (g *Guest) Linux61(t testing.TB) bool {
	t.Helper()
	return strings.HasPrefix(g.Run(t, "uname -r"), "6.1.")
}

// Install copies a file into the guest, once, and returns its path there.
// A program starts much faster from that path than from /share.
func (g *Guest) Install(t testing.TB, path string) string {
	t.Helper()
	g.m.mu.Lock()
	defer g.m.mu.Unlock()
	if there, ok := g.m.installed[path]; ok {
		return there
	}
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	staged := fmt.Sprintf("install-%d", nextID())
	if err := os.WriteFile(filepath.Join(g.Share, staged), data, 0o755); err != nil {
		t.Fatal(err)
	}
	there := filepath.Join("/dev/shm", staged, filepath.Base(path))
	g.Run(t, "mkdir %s; mv /share/%s %s", filepath.Dir(there), staged, Quote(there))
	g.m.installed[path] = there
	return there
}

// RunTests runs a lab test binary inside the guest, and returns its output.
// The variables in env are NAME=value. There, [Each] gives this guest, whose
// scripts, tracepoints and kernel log work as they do from outside.
func (g *Guest) RunTests(t testing.TB, binary, pattern string, env ...string) string {
	t.Helper()
	words := append([]string{"env", envInside + "=" + g.Driver, envScratch + "=/dev/shm"}, env...)
	words = append(words, g.Install(t, binary), "-test.v", "-test.run", pattern)
	out := g.Run(t, "%s", Quote(words...))
	if strings.Contains(out, "no tests to run") {
		t.Fatalf("no test in %s matches %q", binary, pattern)
	}
	return out
}

// Quote returns words as a shell must be given them to take each literally.
func Quote(words ...string) string {
	quoted := make([]string, len(words))
	for i, w := range words {
		quoted[i] = "'" + strings.ReplaceAll(w, "'", `'\''`) + "'"
	}
	return strings.Join(quoted, " ")
}
