//go:build linux

package lab

import (
	"errors"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

// A Process is a program in the lab's namespace, or a script in a guest.
// Its standard output and standard error are collected together. Each wait
// for it ends the test after LAB_TIMEOUT seconds, 600 by default.
type Process struct {
	name   string
	signal func(syscall.Signal) error

	mu    sync.Mutex
	out   strings.Builder
	wrote chan struct{} // closed and replaced when out grows

	done   chan struct{} // closed once status and err are set
	status int
	err    error
}

func newProcess(name string, signal func(syscall.Signal) error) *Process {
	return &Process{name: name, signal: signal, wrote: make(chan struct{}), done: make(chan struct{})}
}

func (p *Process) record(s string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.out.WriteString(s)
	close(p.wrote)
	p.wrote = make(chan struct{})
}

func (p *Process) finish(status int, err error) {
	p.status, p.err = status, err
	close(p.done)
}

// Output returns what the process has printed so far, without space around it.
func (p *Process) Output() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return strings.TrimSpace(p.out.String())
}

// Done returns a channel that is closed when the process has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Running reports whether the process has yet to end.
func (p *Process) Running() bool {
	select {
	case <-p.done:
		return false
	default:
		return true
	}
}

// WaitFor waits until the process has printed text. The test ends if the process ends first.
func (p *Process) WaitFor(t testing.TB, text string) {
	t.Helper()
	timeout := time.After(patience())
	for {
		running := p.Running()
		p.mu.Lock()
		found, wrote := strings.Contains(p.out.String(), text), p.wrote
		p.mu.Unlock()
		if found {
			return
		}
		if !running {
			t.Fatalf("%s\nended (status %d, error %v) without printing %q:\n%s", p.name, p.status, p.err, text, p.Output())
		}
		select {
		case <-wrote:
		case <-p.done:
		case <-timeout:
			t.Fatalf("%s\nhas not printed %q in %v:\n%s", p.name, text, patience(), p.Output())
		}
	}
}

// Wait waits for the process to end, and returns its output and exit status.
func (p *Process) Wait(t testing.TB) (output string, status int) {
	t.Helper()
	select {
	case <-p.done:
	case <-time.After(patience()):
		t.Fatalf("%s\nhas not ended in %v:\n%s", p.name, patience(), p.Output())
	}
	if p.err != nil {
		t.Fatalf("%s\n%s\n%v", p.name, p.Output(), p.err)
	}
	return p.Output(), p.status
}

// Success is like [Process.Wait], but ends the test unless the status is 0.
func (p *Process) Success(t testing.TB) string {
	t.Helper()
	out, status := p.Wait(t)
	if status != 0 {
		t.Fatalf("%s\nexit status %d:\n%s", p.name, status, out)
	}
	return out
}

// Signal sends a signal to the process; in a guest, to its children too.
func (p *Process) Signal(t testing.TB, sig syscall.Signal) {
	t.Helper()
	if err := p.signal(sig); err != nil && !errors.Is(err, os.ErrProcessDone) {
		t.Fatalf("signalling %s: %v", p.name, err)
	}
}

func (p *Process) stop(t testing.TB) {
	t.Helper()
	if !p.Running() {
		return
	}
	p.Signal(t, syscall.SIGKILL)
	select {
	case <-p.done:
	case <-time.After(30 * time.Second):
		t.Errorf("%s\ndoes not end when killed", p.name)
	}
	if t.Failed() {
		t.Logf("%s\nhad printed:\n%s", p.name, p.Output())
	}
}

// nobody is the user and group that programs run as.
const nobody = 65534

// Command is like [exec.Command], for a program that runs with no privilege.
func Command(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	cmd.Dir = os.Getenv(envScratch)
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	return cmd
}

// Run runs a program with no privilege, and returns what it printed. The test ends unless it succeeds.
func Run(t testing.TB, program string, args ...string) string {
	t.Helper()
	return Start(t, program, args...).Success(t)
}

// Start is like [Run], but does not wait.
func Start(t testing.TB, program string, args ...string) *Process {
	t.Helper()
	return StartCommand(t, Command(program, args...))
}

// StartCommand starts cmd, and kills it if it is still running when the test
// ends. It collects whichever of cmd.Stdout and cmd.Stderr are nil.
func StartCommand(t testing.TB, cmd *exec.Cmd) *Process {
	t.Helper()
	p := newProcess(cmd.String(), func(sig syscall.Signal) error { return cmd.Process.Signal(sig) })
	if cmd.Stdout == nil {
		cmd.Stdout = recorder{p}
	}
	if cmd.Stderr == nil {
		cmd.Stderr = recorder{p}
	}
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	go func() {
		err := cmd.Wait()
		if _, exited := errors.AsType[*exec.ExitError](err); exited {
			err = nil
		}
		p.finish(cmd.ProcessState.ExitCode(), err)
	}()
	t.Cleanup(func() { p.stop(t) })
	return p
}

type recorder struct{ p *Process }

func (r recorder) Write(b []byte) (int, error) {
	r.p.record(string(b))
	return len(b), nil
}

// TempDir is like [testing.T.TempDir], but programs with no privilege can write there.
func TempDir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp(os.Getenv(envScratch), "")
	if err == nil {
		err = os.Chmod(dir, 0o777)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) }) // The supervisor removes what is left.
	return dir
}

func patience() time.Duration {
	seconds, err := strconv.Atoi(os.Getenv("LAB_TIMEOUT"))
	if err != nil {
		seconds = 600
	}
	return time.Duration(seconds) * time.Second
}

var ids atomic.Int64

// nextID returns a number that no earlier run against a kept guest has used.
func nextID() int64 { return time.Now().Unix()*1e6 + ids.Add(1) }
