package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs/ibv"
)

func init() {
	register(&command{
		name:    "doctor",
		summary: "Say what works on this host and with a peer, and what to change",
		usage:   []string{"[ADDR]"},
		about: `
Checks this host's devices and limits. Given ADDR, it tries each provider, or
the one that --provider names, and then asks the peer what it supports. It
changes nothing on either side. Each step waits 5 s, unless --timeout is given.

The exit status is 1 if the peer cannot be reached or loses large packets.`,
		examples: []string{"rpcping doctor", "rpcping doctor nfs1"},
		role:     connects,
		setup:    setupDoctor,
	})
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

var verdictStyles = map[verdict]style{good: green, neutral: dim, doubt: yellow, bad: red}

// A finding is one line of the doctor's report.
type finding struct {
	Check   string  `json:"check"`
	Verdict verdict `json:"verdict"`
	Text    string  `json:"text"`
	Cure    string  `json:"cure,omitempty"`
}

// A doctor prints findings as they come, and keeps them for --json.
type doctor struct {
	*env
	mountPort uint16
	findings  []finding
	report    report
}

func setupDoctor(fs *flagSet) runFunc {
	mountPort := mountPortFlag(fs)
	return func(ctx context.Context, e *env, args []string) (err error) {
		var addr string
		if len(args) > 0 {
			if addr, err = addrArg(args); err != nil {
				return err
			}
		}
		if !fs.given("timeout") {
			e.timeout = doctorTimeout
		}
		d := &doctor{env: e, mountPort: uint16(*mountPort)}
		h := host{root: os.DirFS("/"), linux: runtime.GOOS == "linux"}
		h.devices, h.devicesErr = ibv.Devices()
		d.printf("%s\n", d.stdout.paint(bold, "This host"))
		for _, f := range h.examine() {
			d.add(f)
		}
		if addr != "" {
			d.printf("\n%s\n", d.stdout.paint(bold, addr))
			err = d.examinePeer(ctx, addr, len(h.devices) > 0)
		}
		if err != nil {
			d.report.Errors = max(d.report.Errors, 1)
		}
		return errors.Join(err, d.printJSON(struct {
			report
			Findings []finding `json:"findings"`
		}{d.report, d.findings}))
	}
}

func (d *doctor) add(f finding) {
	d.findings = append(d.findings, f)
	if d.json {
		return
	}
	const column = 23
	head := fmt.Sprintf("  %s %-15s ", d.stdout.paint(verdictStyles[f.Verdict], fmt.Sprintf("%-4s", f.Verdict)), f.Check)
	width := 1 << 30 // in a pipe, one line each
	if d.stdout.live {
		width = d.stdout.width()
	}
	printWrapped(d.stdout, head, column, width, oneLine(f.Text))
	if f.Cure != "" {
		printWrapped(d.stdout, fmt.Sprintf("%*s%s ", column-6, "", d.stdout.paint(bold, "cure:")), column, width, f.Cure)
	}
}
