package simulation

import (
	"flag"
	"fmt"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/testkit/faulty"
	"github.com/xprtrdma/xprtrdma/internal/testkit/simnet"
	"github.com/xprtrdma/xprtrdma/verbs"
)

var (
	firstSeed = flag.Uint64("seed", 0, "the first seed")
	seeds     = flag.Uint64("seeds", 400, "how many seeds to run")
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// Odd seeds run on roce, and even ones on memlink or on TCP. Every fifth is a liveness
// scenario, and the others are safety scenarios.
func TestSeeds(t *testing.T) {
	var (
		calls, failed, events, failures int
		slowest                         time.Duration
	)
	if testing.Short() {
		*seeds = min(*seeds, 60)
	}
	for n := range *seeds {
		seed := *firstSeed + n
		var err error
		if seed%5 == 4 {
			r := playLiveness(t, newLivenessScenario(seed))
			err, slowest = r.err(), max(slowest, r.slowest)
			calls, events = calls+len(r.jobs), events+len(r.cuts)+len(r.rogues)
		} else {
			r := play(t, newScenario(seed))
			if r.err() != nil {
				err = fmt.Errorf("%w\nafter %q", r.err(), r.history)
			}
			calls, events = calls+len(r.all), events+len(r.history)
			for _, c := range r.all {
				if c.err != nil {
					failed++
				}
			}
		}
		if err != nil {
			t.Errorf("replay with -run TestSeeds -seed %d -seeds 1\n%v", seed, err)
			failures++
		}
		if failures == 10 {
			t.FailNow()
		}
		if (n+1)%10000 == 0 || n+1 == *seeds {
			t.Logf("%d seeds: %d events and %d calls; %d calls of safety scenarios were cancelled or failed; the slowest healthy call took %v", n+1, events, calls, failed, slowest)
		}
	}
}

// Two settings turn off parts of the client, and so stand in for their absence.
func TestPlantedStalls(t *testing.T) {
	for name, plant := range map[string]func(*livenessScenario) bool{
		"a stalled connection is never replaced": func(s *livenessScenario) bool {
			s.reconnects = never
			return len(s.cuts) == 0
		},
		"a call that is sent again has no timer": func(s *livenessScenario) bool {
			s.reconnects = 1
			for _, j := range s.jobs {
				if j.fate != healthy && j.fate != slow {
					return false
				}
			}
			return len(s.cuts) == 1
		},
	} {
		t.Run(name, func(t *testing.T) {
			for seed := range uint64(1000) {
				s := newLivenessScenario(seed)
				if plant(s) && strings.Contains(fmt.Sprint(playLiveness(t, s).err()), "is still waiting") {
					if err := playLiveness(t, newLivenessScenario(seed)).err(); err != nil {
						t.Errorf("seed %d fails with no bug planted: %v", seed, err)
					}
					return
				}
			}
			t.Error("no seed shows it")
		})
	}
}

// TestEveryStep fails, resets and cancels each kind of call at each of its steps.
func TestEveryStep(t *testing.T) {
	kinds := map[string]plan{
		"inline":           {args: []int{10}, result: 10},
		"read":             {args: []int{3001}},
		"write":            {result: 3001},
		"read and write":   {args: []int{3001}, result: 3001},
		"too long to copy": {args: []int{11001}, result: 11001},
		"long both ways":   {args: []int{2001, 1001}, result: 3001, noSink: true},
		"with a callback":  {result: 3001, procedure: procCallBack},
	}
	rigs := map[string]scenario{
		"memlink": {},
		"nic":     {client: faulty.Config{NoDetach: true, NoRemoteInvalidation: true, MaxMap: 2048}},
		"tcp":     {onTCP: true},
		"roce":    {network: &simnet.Config{Faults: simnet.Faults{Delay: 5 * time.Microsecond}}},
	}
	for name, s := range rigs {
		s.latency, s.credits, s.inline, s.connections, s.reconnects = 10*time.Microsecond, 1, 1024, 1, forever
		for kind, p := range kinds {
			t.Run(name+"/"+kind, func(t *testing.T) {
				// The handler outlasts CancelGrace.
				p.procedure, p.handling = max(p.procedure, procSlow), 200*time.Millisecond
				for _, e := range []event{failStep, resetConn, cancelAll} {
					for step, struck := 0, true; struck; step++ {
						p.blocking = step%2 == 0
						s.calls, s.events = []plan{p}, map[int]event{step: e}
						r := play(t, &s)
						if struck = len(r.history) > 0; r.err() != nil || !struck && step < 8 && !s.onTCP {
							t.Fatalf("step %d, %q: %v", step, r.history, r.err())
						}
					}
				}
			})
		}
	}
}

// The simulation is worth only as much as the bugs that it catches.
func TestPlantedBugs(t *testing.T) {
	skipInvalidation := func(flags verbs.SendFlags) func(*verbs.SendWR) {
		return func(wr *verbs.SendWR) {
			if wr.Op == verbs.OpLocalInv && wr.Flags&verbs.Detach == flags {
				wr.Op, wr.MR, wr.Flags = verbs.OpWrite, nil, wr.Flags&^verbs.Detach // of no bytes
			}
		}
	}
	shorten := func(op verbs.Opcode) func(*verbs.SendWR) {
		return func(wr *verbs.SendWR) {
			if wr.Op == op && len(wr.SGL) > 0 {
				wr.SGL[0] = wr.SGL[0][:len(wr.SGL[0])-1]
			}
		}
	}
	for name, bug := range map[string]struct {
		tamper  func(*verbs.SendWR)
		symptom string
	}{
		"LOCAL_INV skipped after a reply":  {skipInvalidation(0), "key is still valid"},
		"LOCAL_INV skipped after a cancel": {skipInvalidation(verbs.Detach), "changed after the call returned"},
		"Write one byte short":             {shorten(verbs.OpWrite), "wrong bytes in its result"},
		"Read one byte short":              {shorten(verbs.OpRead), "wrong bytes in argument"},
		"completion lost": {func(wr *verbs.SendWR) {
			if wr.Op == verbs.OpLocalInv {
				wr.Done = nil
			}
		}, "a call hangs"},
	} {
		t.Run(name, func(t *testing.T) {
			if race.Enabled && strings.HasPrefix(name, "LOCAL_INV skipped") {
				t.Skip("the bug makes a real data race, which would fail the run")
			}
			shows := func(seed uint64) bool {
				s := newScenario(seed)
				s.client.Tamper, s.server.Tamper = bug.tamper, bug.tamper
				return strings.Contains(fmt.Sprint(play(t, s).err()), bug.symptom)
			}
			for seed := range uint64(4000) {
				if found := shows(seed); found && shows(seed) {
					t.Logf("seed %d shows it, and again when replayed", seed)
					return
				}
			}
			t.Errorf("no seed says %q", bug.symptom)
		})
	}
}
