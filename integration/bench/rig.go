//go:build linux

package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const (
	// warmup is what every client leaves uncounted.
	warmup = 200 * time.Millisecond

	// patience is how much longer than its round a trial may take.
	patience = 5 * time.Minute
)

// A sample is one round of one contender. The fields with tags are the client's own word.
type sample struct {
	Rate    float64 `json:"calls_per_s"`
	RPCs    float64 `json:"rpcs_per_op"`
	Latency struct {
		P50 float64 `json:"p50"`
		P99 float64 `json:"p99"`
	} `json:"latency_us"`

	cpu          float64 // microseconds for each operation, in all the processes
	serverMemory float64 // the first server's peak, in MiB
	apart        float64 // see coresApart
	instructions float64
}

// A rig builds the contenders' programs, each when it is first needed, and runs them.
type rig struct {
	root     string // of the checkout
	base     string // the commit to compare with
	dir      string // for the programs
	programs map[string]built
	tree     tree
}

func newRig(base string) (r *rig, err error) {
	r = &rig{programs: map[string]built{}}
	r.root, err = output(exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "github.com/xprtrdma/xprtrdma"))
	if err != nil {
		return nil, fmt.Errorf("run this from the checkout: %w", err)
	}
	if base != "" {
		if r.base, err = output(exec.Command("git", "-C", r.root, "rev-parse", "--verify", "--end-of-options", base+"^{commit}")); err != nil {
			return nil, fmt.Errorf("-base %q names no commit of this checkout: %w", base, err)
		}
	}
	r.dir, err = os.MkdirTemp("", "xprtrdma-bench")
	return r, err
}

func (r *rig) close() {
	_ = os.RemoveAll(r.dir) // Both are temporary.
	_ = os.RemoveAll(r.tree.dir)
}

func (r *rig) runScript(ctx context.Context, w io.Writer, script string, short bool) error {
	length := "long"
	if short {
		length = "short"
	}
	cmd := r.shell(ctx, script, length)
	cmd.Stdout, cmd.Stderr = w, os.Stderr
	fmt.Fprintln(w, "```")
	defer fmt.Fprint(w, "```\n\n")
	return cmd.Run()
}

// A launcher starts the processes of one trial.
type launcher struct {
	*rig
	contender
	trial  *trial
	env    []string
	prefix []string // the command that runs the next process
}

// measure runs a contender for one round.
func (r *rig) measure(ctx context.Context, c contender, w workload, d time.Duration) (s sample, err error) {
	l := &launcher{rig: r, contender: c, trial: &trial{workload: w, duration: d, dir: r.dir}}
	l.env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "OTEL_") })
	// Build first, so that nothing is timed beside a compiler.
	for _, command := range append(slices.Clone(c.servers), c.client) {
		if _, err := r.program(ctx, command(l.trial)[0], c.atBase); err != nil {
			return s, err
		}
	}
	if c.countInstructions {
		s.instructions, err = l.instructionsPerCall(ctx)
		return s, err
	}
	if c.needsTree {
		if l.trial.dir, err = r.tree.with(w.files); err != nil {
			return s, err
		}
	}
	if c.otel != nil {
		receiver := startReceiver()
		defer func() { err = cmp.Or(err, receiver.close()) }()
		l.env = slices.Concat(l.env, c.otel, receiver.variables())
	}
	before := coresApart()
	s, err = l.run(ctx)
	s.apart = (before + coresApart()) / 2
	return s, err
}

func (l *launcher) run(ctx context.Context) (s sample, err error) {
	ctx, cancel := context.WithTimeout(ctx, l.trial.duration+patience)
	defer cancel()
	if l.needsTree {
		// NFS has fixed ports, and rpcbind takes registrations on a socket in /run.
		l.prefix = []string{"unshare", "--net", "--mount", "sh", "-ec", `ip link set lo up; mount -t tmpfs run /run; exec "$@"`, "sh"}
	}
	var pids []int
	for _, server := range l.servers {
		cmd, err := l.startServer(ctx, server)
		if err != nil {
			return s, err
		}
		defer func() {
			cancel()
			_ = cmd.Wait() // It has just been killed.
		}()
		pids = append(pids, cmd.Process.Pid)
		if l.needsTree {
			l.prefix = []string{"nsenter", "--net", "--target", strconv.Itoa(cmd.Process.Pid)}
		}
	}

	client, err := l.prepare(ctx, l.client)
	if err != nil {
		return s, err
	}
	if l.trial.busy {
		for range runtime.NumCPU() {
			go func() {
				for ctx.Err() == nil { //nolint:staticcheck // It is there to take a core.
				}
			}()
		}
	}
	var out bytes.Buffer
	client.Stdout = &out
	if err := client.Start(); err != nil {
		return s, err
	}
	// Start-up and shutdown lie outside the middle of the round.
	cores := coresInUse(append(pids, client.Process.Pid), warmup+l.trial.duration/5, l.trial.duration*3/4)
	if err := client.Wait(); err != nil {
		return s, failure("client", client, err)
	}
	if err := json.Unmarshal(out.Bytes(), &s); err != nil || s.Rate <= 0 {
		return s, failure("client", client, cmp.Or(err, errors.New("no call ended")))
	}
	s.cpu = 1e6 * cores / s.Rate
	if len(pids) > 0 {
		s.serverMemory = peakMemory(pids[0])
	}
	return s, nil
}

// prepare returns a process to start. When ctx ends, its whole process group is killed.
func (l *launcher) prepare(ctx context.Context, c command) (cmd *exec.Cmd, err error) {
	argv := c(l.trial)
	if argv[0], err = l.program(ctx, argv[0], l.atBase); err != nil {
		return nil, err
	}
	argv = slices.Concat(l.prefix, argv)
	if l.trial.oneCore {
		argv = append([]string{"taskset", "--cpu-list", strconv.Itoa(allowedCores()[0])}, argv...)
	}
	cmd = exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.Env, cmd.Stderr = l.env, new(strings.Builder)
	cmd.WaitDelay = time.Second // for a child that outlives it, and holds its standard error
	return cmd, nil
}

func failure(end string, cmd *exec.Cmd, err error) error {
	return fmt.Errorf("the %s: %w: %s", end, err, strings.TrimSpace(fmt.Sprint(cmd.Stderr)))
}

var addrForm = regexp.MustCompile(`127\.[\d.]+:\d+`)

// startServer starts a server, and notes in the trial where it listens.
func (l *launcher) startServer(ctx context.Context, server command) (*exec.Cmd, error) {
	cmd, err := l.prepare(ctx, server)
	if err != nil {
		return nil, err
	}
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	line, err := bufio.NewReader(stdout).ReadString('\n')
	if err != nil {
		_ = cmd.Cancel() // It may have ended already.
		return nil, failure("server", cmd, cmp.Or(cmd.Wait(), err))
	}
	l.trial.addr = cmp.Or(addrForm.FindString(line), "127.0.0.1:"+strings.TrimSpace(line))
	return cmd, nil
}

var instructionsForm = regexp.MustCompile(`I\s+refs:\s+([\d,]+)`)

// instructionsPerCall runs the client twice under valgrind, for different numbers
// of calls, so that start-up cancels out. It counts user space only.
func (l *launcher) instructionsPerCall(ctx context.Context) (float64, error) {
	l.prefix = []string{"valgrind", "--tool=cachegrind", "--cache-sim=no", "--cachegrind-out-file=/dev/null"}
	// Valgrind runs one thread at a time, so a second would only spin. It also
	// mishandles the signals by which Go preempts.
	l.env = append(l.env, "GOMAXPROCS=1", "GODEBUG=asyncpreemptoff=1")
	counts := [2]int{2_000, 12_000}
	var totals [2]float64
	for i, count := range counts {
		l.trial.count = count
		cmd, err := l.prepare(ctx, l.client)
		if err != nil {
			return 0, err
		}
		err = cmd.Run()
		match := instructionsForm.FindStringSubmatch(fmt.Sprint(cmd.Stderr))
		if err != nil || match == nil {
			return 0, failure("client", cmd, cmp.Or(err, errors.New("valgrind gave no count")))
		}
		totals[i], _ = strconv.ParseFloat(strings.ReplaceAll(match[1], ",", ""), 64) // It has only digits.
	}
	return (totals[1] - totals[0]) / float64(counts[1]-counts[0]), nil
}
