//go:build linux

package lab

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

// Build compiles the command in dir without cgo, once, and returns the
// program's path. The directory is named from the repository's root.
func Build(t testing.TB, dir string) string {
	t.Helper()
	return build(t, dir, "CGO_ENABLED=0", "build")
}

// BuildIBV is like [Build], with libibverbs. The program runs in a guest: see [Guest.Install].
func BuildIBV(t testing.TB, dir string) string {
	t.Helper()
	return build(t, dir, "CGO_ENABLED=1", "build", "-tags=ibv")
}

// BuildIBVTest is like [BuildIBV], for the tests of the package in dir.
func BuildIBVTest(t testing.TB, dir string, extraTags ...string) string {
	t.Helper()
	return build(t, dir, "CGO_ENABLED=1", "test", "-c", "-vet=off", "-tags="+strings.Join(append([]string{"ibv"}, extraTags...), ","))
}

var builds sync.Map // from the arguments to a func() (string, error)

func build(t testing.TB, dir, cgo string, args ...string) string {
	t.Helper()
	once, _ := builds.LoadOrStore(fmt.Sprint(dir, cgo, args), sync.OnceValues(func() (string, error) {
		program := filepath.Join(os.Getenv(envScratch), fmt.Sprint("bin-", nextID()), filepath.Base(dir))
		cmd := outside("go", append(args, "-buildvcs=false", "-pgo=off", "-ldflags=-w", "-o", program)...)
		cmd.Dir = filepath.Join(os.Getenv(envRoot), dir)
		cmd.Env = append(cmd.Environ(), cgo)
		_, err := output(cmd)
		return program, err
	}))
	program, err := once.(func() (string, error))()
	if err != nil {
		t.Fatal(err)
	}
	return program
}

// Make runs a target of the repository's Makefile.
func Make(t testing.TB, args ...string) {
	t.Helper()
	mustOutput(t, outside("make", append([]string{"-C", os.Getenv(envRoot)}, args...)...))
}
