//go:build linux

// Package lab gives tests a real Linux RDMA peer: Debian kernels under QEMU,
// one with rxe (RoCEv2) and one with siw (iWARP), each running knfsd.
//
// A test package calls [Main] from its TestMain, and its tests ask for a
// guest with [RXE], [SIW] or [Each]. It needs root on Debian 12. Where the
// lab cannot run, tests fail; they are never skipped. README.md describes
// the guests.
package lab

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
)

// What the supervising process tells the tests, through their environment.
const (
	envNamespace = "LAB_NETNS" // the script reads it too
	envScratch   = "LAB_SCRATCH"
	envRoot      = "LAB_ROOT"
	envInside    = "LAB_INSIDE" // the driver of the guest that the tests run in
)

// Main runs the tests in a network namespace of their own, and exits.
//
// A Go process cannot move all its threads into a namespace, so the test
// binary runs again inside one. The first process stays outside and, however
// the second ends, removes the guests, the namespace and all that was
// started in it.
func Main(m *testing.M) {
	if os.Getenv(envScratch) != "" {
		os.Exit(m.Run())
	}
	status, err := supervise()
	if err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		status = max(status, 1)
	}
	os.Exit(status)
}

func supervise() (status int, err error) {
	if os.Geteuid() != 0 {
		return 0, errors.New("network namespaces and tap devices need root")
	}
	dir, err := os.Getwd()
	if err != nil {
		return 0, err
	}
	root, topic, ok := cutLast(dir, "/integration/")
	if !ok {
		return 0, fmt.Errorf("%s is not a package under integration/", dir)
	}
	name := setting("LAB_NAME", "rdmalab") + "-" + strings.ReplaceAll(topic, "/", "-")
	unlock, err := lock(name)
	if err != nil {
		return 0, err
	}
	defer unlock()

	scratch, err := os.MkdirTemp("", name+"-")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(scratch)
	if err := errors.Join(os.Chmod(scratch, 0o755),
		os.Setenv(envScratch, scratch), os.Setenv(envRoot, root), os.Setenv(envNamespace, name)); err != nil {
		return 0, err
	}

	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT, syscall.SIGHUP, syscall.SIGPIPE)
	if os.Getenv("LAB_KEEP") == "" {
		if err := removeNamespace(name); err != nil {
			return 0, err
		}
		defer func() { err = errors.Join(err, removeNamespace(name)) }()
	}
	if !namespaceExists(name) {
		if _, err := output(exec.Command("ip", "netns", "add", name)); err != nil {
			return 0, err
		}
		if _, err := output(exec.Command("ip", "-n", name, "link", "set", "lo", "up")); err != nil {
			return 0, err
		}
	}
	return runAgain(name, signals)
}

// runAgain runs this program in the namespace, and passes signals on to it.
func runAgain(namespace string, signals <-chan os.Signal) (status int, err error) {
	self, err := os.Executable()
	if err != nil {
		return 0, err
	}
	cmd := exec.Command("nsenter", append([]string{"--net=" + namespacePath(namespace), self}, os.Args[1:]...)...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	go func() {
		for s := range signals {
			_ = cmd.Process.Signal(s) // It may have ended.
		}
	}()
	err = cmd.Wait()
	if cmd.ProcessState.Exited() {
		return cmd.ProcessState.ExitCode(), nil
	}
	return 1, err
}

// lock keeps a second run of the same name from removing this one's guests.
// The lock is an abstract socket, which leaves no file behind.
func lock(name string) (unlock func(), err error) {
	fd, err := syscall.Socket(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if err := syscall.Bind(fd, &syscall.SockaddrUnix{Name: "@rdma-lab/" + name}); err != nil {
		_ = syscall.Close(fd)
		return nil, fmt.Errorf("the lab %s is in use; set LAB_NAME to have another: %w", name, err)
	}
	return func() { _ = syscall.Close(fd) }, nil
}

func namespacePath(name string) string { return filepath.Join("/run/netns", name) }

func namespaceExists(name string) bool {
	_, err := os.Stat(namespacePath(name))
	return err == nil
}

func removeNamespace(name string) error {
	if !namespaceExists(name) {
		return nil
	}
	var errs []error
	for _, m := range machines {
		errs = append(errs, m.remove())
	}
	pids, err := output(exec.Command("ip", "netns", "pids", name))
	errs = append(errs, err)
	for field := range strings.FieldsSeq(pids) {
		if pid, err := strconv.Atoi(field); err == nil {
			_ = syscall.Kill(pid, syscall.SIGKILL) // It may have ended.
		}
	}
	_, err = output(exec.Command("ip", "netns", "del", name))
	return errors.Join(append(errs, err)...)
}

// outside returns a command that runs in the supervisor's namespace, where
// modules and packages can be downloaded.
func outside(name string, args ...string) *exec.Cmd {
	net := fmt.Sprintf("--net=/proc/%d/ns/net", os.Getppid())
	return exec.Command("nsenter", append([]string{net, name}, args...)...)
}

// output runs cmd and returns its standard output. An error includes its standard error.
func output(cmd *exec.Cmd) (string, error) {
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s%s", cmd, err, out, stderr.String())
	}
	return strings.TrimSpace(string(out)), nil
}

func mustOutput(t testing.TB, cmd *exec.Cmd) string {
	t.Helper()
	out, err := output(cmd)
	if err != nil {
		t.Fatal(err)
	}
	return out
}

func setting(name, fallback string) string {
	if v := os.Getenv(name); v != "" {
		return v
	}
	return fallback
}

func cutLast(s, sep string) (before, after string, found bool) {
	i := strings.LastIndex(s, sep)
	if i < 0 {
		return s, "", false
	}
	return s[:i], s[i+len(sep):], true
}
