//go:build ibv && cgo && linux

package main

import (
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/internal/testkit/standin"
)

func TestSelfTestOnStandIns(t *testing.T) {
	if standin.Driver() == "" {
		library := standin.Build(t)
		for _, driver := range standin.Drivers {
			if out, err := library.Command(driver, "^"+t.Name()+"$").CombinedOutput(); err != nil {
				t.Errorf("%s: %v:\n%s", driver, err, out)
			}
		}
		return
	}
	res := rpcping(t, "doctor", "--self-test", standin.Addr, "--timeout", "1m")
	res.want(t, cli.ExitOK, "registration per-call", "ok   cancel")
	if windows := strings.Contains(res.stdout, "registration windows"); windows != standin.HasWindows() {
		t.Errorf("windows were tested: %t", windows)
	}

	standin.SetFault(t, "ibv_create_cq")
	res = rpcping(t, "doctor", "--self-test", standin.Addr, "--json")
	res.want(t, cli.ExitFailed, "the self-test failed")
	wantFinding(t, doctorFindings(t, res), "connect", bad, "create a completion queue")
}
