// Package matrix runs 'rpcping bench --verify' between two processes, for every
// operation over the whole range of sizes. It needs Linux and about 3 GiB of
// memory, but neither the lab nor root.
package matrix

import (
	"bufio"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/xprtrdma/xprtrdma/internal/loopback"
)

// sizes include each side of the points at which a call and a reply outgrow 8 KiB.
var sizes = []int{0, 1, 3, 1024, 4096, 8120, 8121, 8132, 8133, 8136, 8137, 8193, 65537, 1 << 20, 1<<20 + 1, 16<<20 - 1, 16 << 20}

func TestVerify(t *testing.T) {
	rpcping := filepath.Join(t.TempDir(), "rpcping")
	build := exec.Command("go", "build", "-pgo=off", "-o", rpcping, "./cmd/rpcping")
	build.Dir = "../.."
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	for _, provider := range []string{"iwarp", "roce"} {
		t.Run(provider, func(t *testing.T) {
			addr := serve(t, rpcping, provider)
			for _, op := range []string{"null", "read", "write", "echo", "long"} {
				for i, size := range sizes {
					for _, depth := range []int{1, 64} {
						if op == "null" && size > 1 || size == 16<<20-1 && depth > 1 {
							continue
						}
						t.Run(fmt.Sprintf("%s/size=%d/depth=%d", op, size, depth), func(t *testing.T) {
							calls := depth + 2
							if size < 1<<20 {
								calls = 300
							}
							bench(t, calls, exec.CommandContext(t.Context(), rpcping, "bench", addr, "--provider", provider, "--op", op,
								"--size", strconv.Itoa(size), "--depth", strconv.Itoa(depth), fmt.Sprint("--async=", i%2 == 1),
								"-c", strconv.Itoa(calls), "--verify", "--json"))
						})
					}
				}
			}
		})
	}
}

// serve starts a server, and checks at the end that SIGTERM stops it cleanly.
func serve(t *testing.T, rpcping, provider string) (addr string) {
	cmd := exec.Command(rpcping, "serve", "--provider", provider, "--listen", netip.AddrPortFrom(loopback.Addr(), 0).String())
	cmd.Stderr = os.Stderr
	stdout, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	lines := bufio.NewReader(stdout)
	t.Cleanup(func() {
		if err := cmd.Process.Signal(syscall.SIGTERM); err != nil {
			t.Error(err)
		}
		last, _ := lines.ReadString('\n')
		if err := cmd.Wait(); err != nil || !strings.Contains(last, " 0 failed") {
			t.Errorf("the server ended with %q: %v", last, err)
		}
	})
	first, _ := lines.ReadString('\n')
	if _, err := fmt.Sscanf(first, "listening on %s", &addr); err != nil {
		t.Fatalf("the server did not start: %v", err)
	}
	return addr
}

func bench(t *testing.T, calls int, cmd *exec.Cmd) {
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	var r struct {
		Calls, Errors int
		Stats         map[string]float64
	}
	if err != nil || json.Unmarshal(out, &r) != nil || r.Calls != calls || r.Errors != 0 ||
		r.Stats["reconnects"] != 0 || r.Stats["reg_mr"] != r.Stats["local_inv"]+r.Stats["remote_inv"] {
		t.Errorf("%v\n%s%s", err, out, &stderr)
	}
}
