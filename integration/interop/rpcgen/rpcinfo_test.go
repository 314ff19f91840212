//go:build interop

package rpcgen_test

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/xprt/rpcbind"
)

const storeProgram = 0x20000017 // of the example

// The example announces itself, and the guest's rpcinfo and package rpcbind find it.
func TestRpcinfo(t *testing.T) {
	g, example := lab.SIW(t), lab.Build(t, "examples/generated")
	args := []string{"-provider", "iwarp", "-serve", "-announce", "-rdma", "[::]:20050", "-tcp", "[::]:20051"}

	t.Run("by rpcbind", func(t *testing.T) {
		server := g.Start(t, "exec %s %s", g.Install(t, example), lab.Quote(args...))
		server.WaitFor(t, "serving")
		expectListed(t, g, g.Addr, g.Addr6)

		taken := g.Start(t, "%s -provider iwarp -serve -announce -rdma :20052 -tcp :20053", g.Install(t, example))
		if out, status := taken.Wait(t); status == 0 || !strings.Contains(out, "registered already") {
			t.Errorf("a second server ended with %d: %s", status, out)
		}
		expectListed(t, g, g.Addr, g.Addr6)

		server.Signal(t, syscall.SIGTERM)
		server.WaitFor(t, "withdrawn")
		if out := g.Run(t, "rpcinfo"); strings.Contains(out, fmt.Sprint(storeProgram)) {
			t.Errorf("it is still listed:\n%s", out)
		}
	})
	t.Run("by the responder", func(t *testing.T) {
		server := lab.NewHost(t).Start(t, example, args...)
		server.WaitFor(t, "serving")
		expectListed(t, g, g.Host, g.Host6)
		expectAddressList(t, g)
		server.Signal(t, syscall.SIGTERM)
		server.Success(t)
	})
}

// rpcinfo -l calls GETADDRLIST.
func expectAddressList(t *testing.T, g *lab.Guest) {
	t.Helper()
	out := g.Run(t, "rpcinfo -l %[1]s %[3]d 1; rpcinfo -l -T tcp6 %[2]s %[3]d 1", g.Host, g.Host6, storeProgram)
	t.Log(out)
	for _, want := range []string{
		"inet/tcp/cots_ord " + g.Host + ".78.83", "inet/rdma/cots_ord " + g.Host + ".78.82",
		"inet6/tcp/cots_ord " + g.Host6 + ".78.83", "inet6/rdma/cots_ord " + g.Host6 + ".78.82",
	} {
		if !strings.Contains(strings.Join(strings.Fields(out), " "), want) {
			t.Errorf("rpcinfo -l did not print %s", want)
		}
	}
}

func expectListed(t *testing.T, g *lab.Guest, host, host6 string) {
	t.Helper()
	out := g.Run(t, "rpcinfo %[1]s; rpcinfo -p %[1]s; rpcinfo -s %[1]s; rpcinfo -T tcp %[1]s %[3]d 1; rpcinfo -T tcp6 %[2]s %[3]d", host, host6, storeProgram)
	t.Log(out)
	for _, want := range []string{
		`1 +rdma +0\.0\.0\.0\.78\.82 `, `1 +rdma6 +::\.78\.82 `, `1 +tcp +0\.0\.0\.0\.78\.83 `, `1 +tcp6 +::\.78\.83 `,
		`1 +tcp +20051`, `version 1 ready and waiting\nprogram \d+ version 1 ready`,
	} {
		if !regexp.MustCompile(fmt.Sprint(storeProgram, " +", want)).MatchString(out) {
			t.Errorf("rpcinfo printed nothing like %s", want)
		}
	}
	for _, addr := range []string{host, host6} {
		client := rpcbind.Client{Addr: addr}
		for network, want := range map[string]uint16{"rdma": 20050, "tcp": 20051} {
			if port, err := client.Lookup(t.Context(), network, storeProgram, 1); port != want {
				t.Errorf("%s at %s is on port %d: %v", network, addr, port, err)
			}
			if _, err := client.Lookup(t.Context(), network, storeProgram+1, 1); !errors.Is(err, rpcbind.ErrNotRegistered) {
				t.Errorf("another program on %s at %s: %v", network, addr, err)
			}
		}
	}
}
