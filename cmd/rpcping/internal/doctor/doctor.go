// Package doctor is 'rpcping doctor', which checks a host, its cards and a peer.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"strings"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/terminal"
	"github.com/xprtrdma/xprtrdma/internal/packetio"
	"github.com/xprtrdma/xprtrdma/verbs/ibv"
)

// Command is 'rpcping doctor'.
var Command = &cli.Command{
	Name:    "doctor",
	Summary: "Say what works on this host and with a peer, and what to change",
	Usage:   []string{"[ADDR]", "--self-test [IP]"},
	About: `
Checks this host's devices and limits. Given ADDR, it tries each provider, or
the one that --provider names, and then asks the peer what it supports. It
changes nothing on either side. Each step waits 5 s, unless --timeout is given.

--self-test runs a client and a server on this host's card, through every kind
of chunk and a cancelled call, in each registration mode. IP is an address of
the card; by default every card is tested. Paste the report into a bug.

The exit status is 1 if the peer cannot be reached or loses large packets, or
if the self-test fails.`,
	Examples: []string{"rpcping doctor", "rpcping doctor nfs1", "rpcping doctor --self-test"},
	Role:     cli.Connects,
	Setup:    setupDoctor,
}

const doctorTimeout = 5 * time.Second

// A verdict is how a check came out.
type verdict string

const (
	good    verdict = "ok"
	neutral verdict = "info" // does not apply, or could not be tested
	doubt   verdict = "warn"
	bad     verdict = "FAIL"
)

var verdictStyles = map[verdict]terminal.Style{good: terminal.Green, neutral: terminal.Dim, doubt: terminal.Yellow, bad: terminal.Red}

// A finding is one line of the doctor's report.
type finding struct {
	Check   string  `json:"check"`
	Verdict verdict `json:"verdict"`
	Text    string  `json:"text"`
	Cure    string  `json:"cure,omitempty"`
}

// A doctor prints findings as they come, and keeps them for --json.
type doctor struct {
	*cli.Env
	mountPort uint16
	longCall  bool // the user allows a call that some servers cannot take
	findings  []finding
	report    cli.Report
}

func setupDoctor(fs *cli.Flags) cli.RunFunc {
	mountPort := cli.MountPortFlag(fs)
	longCall := fs.Bool("long-call", false, "test the path with a long call, which some servers drop or crash on")
	selfTest := fs.Bool("self-test", false, "test this host's card against itself")
	return func(ctx context.Context, e *cli.Env, args []string) (err error) {
		var addr string
		switch {
		case len(args) == 0:
		case *selfTest:
			addr, err = ipArg(args)
		default:
			addr, err = cli.AddrArg(args)
		}
		if err != nil {
			return err
		}
		if !fs.Given("timeout") && !*selfTest {
			e.Timeout = doctorTimeout
		}
		d := &doctor{Env: e, mountPort: uint16(*mountPort), longCall: *longCall}
		h := host{root: packetio.Root, linux: runtime.GOOS == "linux"}
		h.devices, h.devicesErr = ibv.Devices()
		d.Printf("%s\n", d.Stdout.Paint(terminal.Bold, "This host"))
		for _, f := range h.examine() {
			d.add(f)
		}
		if *selfTest {
			d.describeBuild(h)
			err = d.selfTest(ctx, addr)
		} else if addr != "" {
			d.Printf("\n%s\n", d.Stdout.Paint(terminal.Bold, addr))
			err = d.examinePeer(ctx, addr, len(h.devices) > 0)
		}
		if err != nil {
			d.report.Errors = max(d.report.Errors, 1)
		}
		return errors.Join(err, d.PrintJSON(struct {
			cli.Report
			Findings []finding `json:"findings"`
		}{d.report, d.findings}))
	}
}

// ipArg parses arguments that are one IP address and nothing else.
func ipArg(args []string) (string, error) {
	if err := cli.WantArgs(args, "IP"); err != nil {
		return "", err
	}
	ip, err := netip.ParseAddr(strings.Trim(args[0], "[]"))
	if err != nil || ip.IsUnspecified() {
		return "", cli.Usagef("--self-test takes an IP address of this host's card, not %q", args[0])
	}
	return ip.String(), nil
}

func (d *doctor) add(f finding) {
	d.findings = append(d.findings, f)
	if d.JSON {
		return
	}
	const column = 23
	head := fmt.Sprintf("  %s %-15s ", d.Stdout.Paint(verdictStyles[f.Verdict], fmt.Sprintf("%-4s", f.Verdict)), f.Check)
	width := 1 << 30 // in a pipe, one line each
	if d.Stdout.Live {
		width = d.Stdout.Width()
	}
	terminal.PrintWrapped(d.Stdout, head, column, width, cli.OneLine(f.Text))
	if f.Cure != "" {
		terminal.PrintWrapped(d.Stdout, fmt.Sprintf("%*s%s ", column-6, "", d.Stdout.Paint(terminal.Bold, "cure:")), column, width, f.Cure)
	}
}
