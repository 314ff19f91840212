//go:build lab

// Package rping_test runs librdmacm's own test programs against rpcping rping
// and package rsocket.
package rping_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// awaitListener waits until a program in the guest listens on an RDMA port.
func awaitListener(t *testing.T, g *lab.Guest, port int) {
	t.Helper()
	g.Run(t, `timeout 60 bash -c 'until rdma resource show cm_id | grep "LISTEN.*:%d "; do sleep 0.1; done'`, port)
}

const rounds = 20

func TestRping(t *testing.T) {
	rpcping := lab.Build(t, "cmd/rpcping")
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		for i, tc := range []struct {
			name      string
			size      int
			fixed     bool
			clientReg uint64
		}{{"fastreg", 64, false, 2 * rounds}, {"fixed", 65535, true, 0}} {
			port := 7174 + i
			args := func(host string, more ...string) []string {
				return append([]string{"rping", fmt.Sprintf("%s:%d", host, port), "--provider", g.Provider,
					"-c", fmt.Sprint(rounds), "--size", fmt.Sprint(tc.size), fmt.Sprintf("--fixed-mr=%t", tc.fixed)}, more...)
			}
			t.Run(tc.name+"/client", func(t *testing.T) {
				server := g.Start(t, "rping -s -V -v -a %s -p %d -S %d | cut -c1-60", g.Addr, port, tc.size)
				awaitListener(t, g, port)
				var got struct {
					Calls, Errors uint64
					Stats         struct {
						RegMR    uint64 `json:"reg_mr"`
						LocalInv uint64 `json:"local_inv"`
					}
				}
				out := lab.Run(t, rpcping, args(g.Addr, "--json")...)
				if err := json.Unmarshal([]byte(out), &got); err != nil || got.Calls != rounds || got.Errors != 0 ||
					got.Stats.RegMR != tc.clientReg || got.Stats.LocalInv != tc.clientReg {
					t.Errorf("rpcping printed %s (%v)", out, err)
				}
				sawEveryRound(t, server.Success(t))
			})
			t.Run(tc.name+"/server", func(t *testing.T) {
				server := lab.Start(t, rpcping, args(g.Host, "--listen")...)
				server.WaitFor(t, "listening on")
				sawEveryRound(t, g.Run(t, "rping -c -V -v -a %s -p %d -S %d -C %d | cut -c1-60", g.Host, port, tc.size, rounds))
				sawEveryRound(t, server.Success(t))
			})
		}
	})
}

func sawEveryRound(t *testing.T, output string) {
	t.Helper()
	if strings.Count(output, "ping data: rdma-ping-") != rounds || !strings.Contains(output, "rdma-ping-19: TUVWXYZ[") {
		t.Errorf("want %d rounds, got:\n%s", rounds, output)
	}
}
