package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// A finding is a line of the doctor's report, as --json gives it.
type finding struct{ Check, Verdict, Text, Cure string }

const (
	good  = "ok"
	doubt = "warn"
	bad   = "FAIL"
)

func wantFinding(t *testing.T, findings []finding, check, v, part string) {
	t.Helper()
	if !slices.ContainsFunc(findings, func(f finding) bool {
		return f.Check == check && f.Verdict == v && strings.Contains(f.Text+"|"+f.Cure, part)
	}) {
		t.Errorf("no finding %s %s with %q in %+v", v, check, part, findings)
	}
}

func doctorFindings(t *testing.T, res outcome) []finding {
	t.Helper()
	var r struct{ Findings []finding }
	if err := json.Unmarshal([]byte(res.stdout), &r); err != nil {
		t.Fatalf("%+v: %v", res, err)
	}
	return r.Findings
}

func TestDoctorThisHost(t *testing.T) {
	rpcping(t, "doctor").want(t, cli.ExitOK, "This host\n", "iwarp")
}

func TestDoctorTestServer(t *testing.T) {
	addr, _ := startServe(t, "--provider", "iwarp", "--credits", "2", "--inline-size", "2k")
	res := rpcping(t, "doctor", addr, "--provider", "iwarp", "--json", "--timeout", "1m")
	res.want(t, cli.ExitOK, `"provider":"iwarp"`)
	findings := doctorFindings(t, res)
	wantFinding(t, findings, "thresholds", doubt, "2048 bytes inline to it, 2048 from it")
	wantFinding(t, findings, "credits", doubt, "2 calls")
	wantFinding(t, findings, "programs", good, "test program")
	wantFinding(t, findings, "packets out", good, "16 KiB")
	wantFinding(t, findings, "packets in", good, "pass")
	wantFinding(t, findings, "invalidation", good, "remote")
}

func TestDoctorNFSServer(t *testing.T) {
	_, doctor := startNFS(t.Context(), t, nfstest.Faults{})
	res := doctor("doctor @ --timeout 1m")
	res.want(t, cli.ExitOK, "NFS versions    3, 4.1\n", `exports /export, /private\x1b[2J`, "info packets in      not tested")
}

func TestDoctorUnreachable(t *testing.T) {
	addr := closedAddr(t)
	res := rpcping(t, "doctor", addr, "--provider", "iwarp", "--json")
	res.want(t, cli.ExitFailed, addr, "connection refused")
	wantFinding(t, doctorFindings(t, res), "iwarp", bad, "portlist")
}

func TestDoctorBlamesThePathOnlyOnEvidence(t *testing.T) {
	slow(t)
	large := func(resp *xprt.Response) bool {
		return len(resp.Payloads) > 0 && len(resp.Payloads[0].Data) == 16<<10
	}
	for want, start := range map[string]func(*testing.T, *xprt.Server) string{
		"the server hung up": func(t *testing.T, s *xprt.Server) string {
			return serveAltered(t, s, func(ctx context.Context, resp *xprt.Response) {
				if large(resp) {
					s.Conns()[0].Close()
					<-ctx.Done()
				}
			})
		},
		"the server dropped this one": func(t *testing.T, s *xprt.Server) string {
			return serveAltered(t, s, func(ctx context.Context, resp *xprt.Response) {
				if large(resp) {
					<-ctx.Done()
				}
			})
		},
		"no longer answers": func(t *testing.T, s *xprt.Server) string {
			return serveAltered(t, s, func(ctx context.Context, resp *xprt.Response) {
				if large(resp) {
					s.Close()
				}
			})
		},
		"the same MTU": func(t *testing.T, s *xprt.Server) string {
			return narrowPath(t, serveAltered(t, s, func(context.Context, *xprt.Response) {}))
		},
	} {
		t.Run(want, func(t *testing.T) {
			t.Parallel()
			res := rpcping(t, "doctor", start(t, new(xprt.Server)), "--provider", "iwarp", "--json", "--timeout", "4s")
			res.want(t, cli.ExitFailed, "packets in")
			wantFinding(t, doctorFindings(t, res), "packets in", bad, want)
		})
	}
}

// narrowPath relays TCP connections to addr, and delivers only the first 8 KiB
// that come back on each.
func narrowPath(t *testing.T, addr string) string {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.Close() })
	go func() {
		for {
			near, err := l.Accept()
			if err != nil {
				return
			}
			go func() {
				defer near.Close()
				if far, err := net.Dial("tcp", addr); err == nil {
					defer far.Close()
					go func() { _, _ = io.CopyN(near, far, 8<<10) }()
					_, _ = io.Copy(far, near)
				}
			}()
		}
	}()
	return l.Addr().String()
}

// Some servers drop a long call, and one crashes on it.
func TestDoctorSendsALongCallOnlyIfAsked(t *testing.T) {
	_, doctor := startNFS(t.Context(), t, nfstest.Faults{})
	for line, want := range map[string]string{"": "took a Send of 8192 bytes; --long-call", "--long-call": "fetched 16 KiB"} {
		res := doctor("doctor @ --timeout 1m --json " + line)
		res.want(t, cli.ExitOK, want, fmt.Sprintf(`"long_calls":%d`, min(len(line), 1)))
	}
}

func TestSelfTest(t *testing.T) {
	res := rpcping(t, "doctor", "--self-test", "--provider", "iwarp", "--json")
	res.want(t, cli.ExitOK, "registration frwr")
	for check, part := range map[string]string{"long and Reply": "to 1048576 bytes", "under load": "1200 calls", "plain slices": "16 reads", "cancel": "the buffer was safe"} {
		wantFinding(t, doctorFindings(t, res), check, good, part)
	}
	rpcping(t, "doctor", "--self-test", "nfs1").want(t, cli.ExitUsage, "takes an IP address")
}
