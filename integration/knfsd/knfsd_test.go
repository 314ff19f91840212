//go:build lab

// Package knfsd_test runs our client against Linux's server: roce against
// rxe, iwarp against siw, and ibv inside the guest on both.
package knfsd_test

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// envRPCPing names the rpcping with ibv, to the tests inside the guest.
const envRPCPing = "LAB_RPCPING"

func TestIBV(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		rpcping := g.Install(t, lab.BuildIBV(t, "cmd/rpcping"))
		t.Log(g.RunTests(t, lab.BuildIBVTest(t, "integration/knfsd", "lab"),
			"^Test(Ping|Copy|InlineThreshold|ChunkKinds|TraceFile|Unmapping|Errors)$", envRPCPing+"="+rpcping))
	})
}

// A client is one way to reach a guest's knfsd.
type client struct {
	*lab.Guest
	provider string
	crc      bool
	dir      string // an empty directory that knfsd exports
}

// eachClient runs test for each client that can run here.
func eachClient(t *testing.T, test func(*testing.T, *client)) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		c := newClient(t, g)
		t.Run(c.provider, func(t *testing.T) { test(t, c) })
		if c.provider == "iwarp" {
			c := newClient(t, g)
			c.crc = true
			t.Run("iwarp+crc", func(t *testing.T) { test(t, c) })
		}
	})
}

func newClient(t *testing.T, g *lab.Guest) *client {
	t.Helper()
	c := &client{Guest: g, provider: g.Provider, dir: g.Run(t, "d=$(mktemp -d -p /export); chmod 777 $d; echo $d")}
	t.Cleanup(func() { g.Run(t, "rm -rf %s", c.dir) })
	if lab.Inside() {
		c.provider = "ibv"
	}
	return c
}

// remote names a file in c.dir as rpcping takes it.
func (c *client) remote(name string) string { return c.Addr + ":" + c.dir + "/" + name }

// start starts rpcping, as a user with no privilege.
func (c *client) start(t *testing.T, args ...string) *lab.Process {
	t.Helper()
	program := os.Getenv(envRPCPing)
	if !lab.Inside() {
		program = lab.Build(t, "cmd/rpcping")
	}
	args = append(args, "--provider", c.provider)
	if c.crc {
		args = append(args, "--crc")
	}
	return lab.Start(t, program, args...)
}

// A report is the part of rpcping's JSON that the tests read.
type report struct {
	Provider      string
	Calls, Errors int
	Seconds       float64
	Stats         struct {
		RegMR       int `json:"reg_mr"`
		LocalInv    int `json:"local_inv"`
		RemoteInv   int `json:"remote_inv"`
		Completions int
		Reconnects  int
	}
}

// rpcping runs a command that must succeed, over the provider that it was told to use.
func (c *client) rpcping(t *testing.T, args ...string) (r report) {
	t.Helper()
	out := c.start(t, append(args, "--json")...).Success(t)
	// Warnings come before the object.
	if err := json.NewDecoder(strings.NewReader(out[max(0, strings.Index(out, "{")):])).Decode(&r); err != nil || r.Provider != c.provider || r.Errors != 0 {
		t.Fatalf("rpcping %s: want a report of no errors over %s (%v):\n%s", args, c.provider, err, out)
	}
	return r
}

func TestPing(t *testing.T) {
	eachClient(t, func(t *testing.T, c *client) {
		if r := c.rpcping(t, c.Addr, "-c", "5", "-i", "10ms"); r.Calls != 5 {
			t.Errorf("made %d calls, want 5", r.Calls)
		}
	})
}
