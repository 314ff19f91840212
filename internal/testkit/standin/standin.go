//go:build ibv && cgo && linux

// Package standin lets tests run the ibv provider with no card. It builds a
// library that, when preloaded, takes the place of libibverbs and librdmacm and
// behaves as one card's driver does. Both ends of a connection are in one process.
//
// What it knows of each driver was read in rdma-core's and Linux's source, and is
// in testdata/drivers.h. It proves nothing about a card's firmware. A request runs
// inside the call that posts it, so what the stand-in counts and times is the host's
// share of the work.
package standin

import (
	"embed"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// Addr is the address of the stand-in's card. No packet is sent to it.
const Addr = "192.0.2.77"

const envDriver = "STANDIN_DRIVER"

// Drivers lists the cards that have a stand-in, by driver. mlx5 is a ConnectX on RoCE,
// and mlx5_ib one on InfiniBand. irdma is an E810 on iWARP, irdma_roce one on RoCE, and
// i40iw the same driver on an X722.
var Drivers = []string{"mlx5", "mlx5_ib", "irdma", "irdma_roce", "i40iw", "bnxt_re", "cxgb4", "rdmavt"}

//go:embed testdata
var sources embed.FS

// A Library is the path of the built stand-in.
type Library string

// Build compiles the stand-in, which takes cc and the libibverbs headers.
func Build(t testing.TB) Library {
	t.Helper()
	dir := t.TempDir()
	if err := os.CopyFS(dir, sources); err != nil {
		t.Fatal(err)
	}
	cc := exec.Command("cc", "-O2", "-shared", "-fPIC", "-Wall", "-o", "standin.so", "testdata/verbs.c", "testdata/cm.c")
	cc.Dir = dir
	if out, err := cc.CombinedOutput(); err != nil {
		t.Fatalf("%v:\n%s", err, out)
	}
	return Library(filepath.Join(dir, "standin.so"))
}

// Command returns a command that runs the test binary again, on a driver's
// stand-in, for the tests that match pattern.
func (l Library) Command(driver, pattern string, args ...string) *exec.Cmd {
	cmd := exec.Command(os.Args[0], append([]string{"-test.v", "-test.timeout=3m", "-test.run", pattern}, args...)...)
	cmd.Env = append(os.Environ(), "LD_PRELOAD="+string(l), envDriver+"="+driver)
	return cmd
}

// Driver returns the driver whose stand-in this process runs on, or "".
func Driver() string { return os.Getenv(envDriver) }

// HasWindows reports whether the provider uses memory windows on this process's stand-in.
func HasWindows() bool { return strings.HasPrefix(Driver(), "mlx5") }
