//go:build lab

// Package ibv_test runs the ibv provider inside the guests, on rxe and siw.
package ibv_test

import (
	"encoding/json"
	"os"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

var passed = regexp.MustCompile(`(?m)^ *--- PASS`)

// runSuite runs a test binary in the guest, and fails if too little of it ran.
func runSuite(t *testing.T, g *lab.Guest, atLeast int, env, binary string, args ...string) {
	t.Helper()
	out := g.Run(t, "%s %s -test.v -test.timeout 8m %s", env, g.Install(t, binary), lab.Quote(args...))
	n := len(passed.FindAllString(out, -1))
	if t.Logf("%d tests passed", n); n < atLeast {
		t.Errorf("want at least %d:\n%s", atLeast, out)
	}
}

// TestProvider runs the conformance suite and the provider's own tests, on rxe
// in both registration modes, with every write checked against cgo's rules.
func TestProvider(t *testing.T) {
	os.Setenv("GOEXPERIMENT", "cgocheck2") // t.Setenv would forbid the parallel subtests
	binary := lab.BuildIBVTest(t, "verbs/ibv")
	os.Unsetenv("GOEXPERIMENT")
	if version := lab.Run(t, "grep", "-c", "-a", "GOEXPERIMENT=cgocheck2", binary); version == "0" {
		t.Fatal("the tests were built without cgocheck2")
	}
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		runSuite(t, g, 60, "IBV_TEST_UNSAFE_WINDOWS=1 IBV_TEST_ADDR="+g.Addr, binary)
	})
}

func TestFRWR(t *testing.T) {
	binary := lab.BuildIBVTest(t, "frwr")
	lab.Each(t, func(t *testing.T, g *lab.Guest) { runSuite(t, g, 10, "XPRTRDMA_TEST_IBV="+g.Addr, binary) })
}

func TestTransport(t *testing.T) {
	binary := lab.BuildIBVTest(t, "xprt", "lab")
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		env := "XPRTRDMA_TEST_IBV=" + g.Addr
		runSuite(t, g, 10, env, binary, "-test.run", "^TestTransport$")
		if g.Driver == "rxe" {
			// A cancelled call's LOCAL_INV can follow the server's invalidation
			// of the same window, which crashes rxe.
			runSuite(t, g, 10, env+" XPRTRDMA_TEST_IBV_MODE=windows", binary,
				"-test.run", "^TestTransport$", "-test.skip", "TestTransport/.*/Cancel.*")
		}
	})
}

// benchArgs are loads that use each kind of chunk.
var benchArgs = [][]string{
	{"--op", "echo", "--size", "300001", "--depth", "4", "-c", "12"},
	{"--op", "long", "--size", "20001", "--depth", "8", "-c", "40"},
}

func checkReport(t *testing.T, out, provider string) {
	t.Helper()
	var r struct {
		Provider      string
		Calls, Errors int
	}
	err := json.NewDecoder(strings.NewReader(out[max(0, strings.Index(out, "{")):])).Decode(&r)
	if err != nil || r.Provider != provider || r.Calls == 0 || r.Errors != 0 {
		t.Errorf("want calls over %s and no errors (%v):\n%s", provider, err, out)
	}
}

// TestServer has the server on ibv answer the pure Go providers and Linux's client.
func TestServer(t *testing.T) {
	inside, outside := lab.BuildIBV(t, "cmd/rpcping"), lab.Build(t, "cmd/rpcping")
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		const port = 22049
		server := g.Start(t, "exec %s serve --provider ibv --listen :%d", g.Install(t, inside), port)
		server.WaitFor(t, "ibv")
		for i, args := range benchArgs {
			addr := []string{g.Addr, "[" + g.Addr6 + "]"}[i] + ":" + strconv.Itoa(port)
			args = append([]string{"bench", addr, "--provider", g.Provider, "--verify", "--json"}, args...)
			checkReport(t, lab.Run(t, outside, args...), g.Provider)
		}

		// The mount gets as far as its second call only if its NULL succeeds.
		trace := g.Trace(t, "sunrpc:rpc_request", "sunrpc:rpc__prog_unavail", "rpcrdma:xprtrdma_reply")
		g.Run(t, "! timeout 60 mount -t nfs -o vers=4.1,proto=rdma,port=%d,retry=0 %s:/ /mnt", port, g.Addr)
		var story []string
		for _, e := range trace.Stop(t) {
			story = append(story, e.Name+" "+e.Text)
		}
		want := regexp.MustCompile(`rpc_request .* NULL .*\nxprtrdma_reply .*\nrpc_request .* EXCHANGE_ID `)
		if text := strings.Join(story, "\n"); !want.MatchString(text) {
			t.Errorf("the kernel's NULL call was not answered:\n%s", text)
		}
		server.Signal(t, syscall.SIGTERM)
		server.Wait(t)
	})
}

// TestClient has the client on ibv call the pure Go providers.
func TestClient(t *testing.T) {
	inside, outside := lab.BuildIBV(t, "cmd/rpcping"), lab.Build(t, "cmd/rpcping")
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		lab.Start(t, outside, "serve", "--provider", g.Provider, "--listen", g.Host).WaitFor(t, g.Provider)
		for _, args := range benchArgs {
			// auto must choose the device.
			checkReport(t, g.Run(t, "%s bench %s --verify --json %s", g.Install(t, inside), g.Host, lab.Quote(args...)), "ibv")
		}
	})
}

// TestSelfTest has doctor find the device by itself, and test it.
func TestSelfTest(t *testing.T) {
	inside := lab.BuildIBV(t, "cmd/rpcping")
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		out := g.Run(t, "%s doctor --self-test --timeout 5m", g.Install(t, inside))
		if t.Log(out); !strings.Contains(out, "Self-test of ibv on "+g.Addr) || !strings.Contains(out, "ok   cancel") {
			t.Error("the self-test did not run to its end")
		}
	})
}

// TestErrors checks that what is wrong with a host is named, with its cure.
func TestErrors(t *testing.T) {
	inside := lab.BuildIBV(t, "cmd/rpcping")
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		ping := g.Install(t, inside) + " --provider ibv -c 1 "
		const nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups "
		const ownDev = "unshare -m sh -c 'mount -t tmpfs none /dev/infiniband; "
		for _, c := range []struct{ script, want string }{
			{ownDev + ping + g.Addr + "'", "--device /dev/infiniband"},
			{ownDev + "install -m 600 /dev/null /dev/infiniband/uverbs0; " + nobody + ping + g.Addr + "'", "uverbs0: permission denied"},
			{"ulimit -l 16; " + nobody + ping + g.Addr, "the memlock limit is 16 KiB and at least"},
			{"trap 'ip link del plain0' EXIT; ip link add plain0 type dummy; ip addr add 203.0.113.1/24 dev plain0; ip link set plain0 up; " +
				ping + "203.0.113.1", "no RDMA device reaches 203.0.113.1"},
			{ping + g.Addr + ":9", "refused"},
		} {
			if out, status := g.Start(t, "%s", c.script).Wait(t); status != 1 || !strings.Contains(out, c.want) {
				t.Errorf("%s: status %d, want 1 and %q:\n%s", c.script, status, c.want, out)
			}
		}
	})
}
