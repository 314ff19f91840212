//go:build linux

package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/xprt"
)

func TestBridgeAsAService(t *testing.T) {
	socket := fmt.Sprint("@rpcping-test-notify-", os.Getpid())
	systemd, err := net.ListenPacket("unixgram", socket)
	if err != nil {
		t.Fatal(err)
	}
	defer systemd.Close()
	t.Setenv("NOTIFY_SOCKET", socket)
	wantState := func(want string) {
		t.Helper()
		state := make([]byte, 100)
		if n, _, err := systemd.ReadFrom(state); err != nil || string(state[:n]) != want {
			t.Errorf("systemd was told %q, %v; want %q", state[:n], err, want)
		}
	}

	server := serveAltered(t, new(xprt.Server), func(context.Context, *xprt.Response) {})
	file := filepath.Join(t.TempDir(), "allow")
	flags := []string{"--provider", "iwarp", "--listen", "tcp://:0", "--to", "rdma://" + server, "--allow-file", file}
	rpcping(t, append([]string{"bridge"}, flags...)...).want(t, cli.ExitFailed, "--allow-file", "no such file")
	writeFile(t, file, nil)
	b := launchBridge(t, 1, flags...)
	wantState("READY=1")
	b.stderr.waitFor("nobody is admitted")
	if _, err := nullOverTCP(b.urls[0], 100003); err == nil {
		t.Error("an empty list let a client in")
	}
	for _, step := range []struct{ text, logged string }{{"127.0.0.1", "was read again"}, {"localhost", "stays as it was"}} {
		writeFile(t, file, []byte(step.text))
		if err := syscall.Kill(os.Getpid(), syscall.SIGHUP); err != nil {
			t.Fatal(err)
		}
		b.stderr.waitFor(step.logged)
		if _, err := nullOverTCP(b.urls[0], 100003); err != nil {
			t.Errorf("after %q: %v", step.text, err)
		}
	}
	if res := b.stop(); res.status != cli.ExitOK {
		t.Errorf("%+v", res)
	}
	wantState("STOPPING=1")
}

func TestHangup(t *testing.T) {
	if signal.Ignored(syscall.SIGHUP) {
		t.Skip("under nohup")
	}
	server := serveAltered(t, new(xprt.Server), func(context.Context, *xprt.Response) {})
	b := launchBridge(t, 1, "--provider", "iwarp", "--listen", "tcp://:0", "--to", "rdma://"+server)
	nfstest.Must(t, syscall.Kill(os.Getpid(), syscall.SIGHUP))
	b.stderr.waitFor("there is no --allow-file")
	if _, err := nullOverTCP(b.urls[0], 100003); err != nil {
		t.Errorf("after SIGHUP: %v", err)
	}
}

// Go ends a program that crashes with status 2, and an address can come at any time.
func TestUnitAlwaysRestarts(t *testing.T) {
	unit, err := os.ReadFile("../../packaging/rpcping-bridge.service")
	nfstest.Must(t, err)
	for setting, want := range map[string]bool{"Restart=always": true, "StartLimitIntervalSec=0": true, "RestartPreventExitStatus": false} {
		if strings.Contains(string(unit), "\n"+setting) != want {
			t.Errorf("the unit should have %s: %t", setting, want)
		}
	}
}
