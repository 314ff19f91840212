//go:build linux

package main

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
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

	server, _ := startServe(t, "--provider", "iwarp")
	file := filepath.Join(t.TempDir(), "allow")
	flags := []string{"--provider", "iwarp", "--listen", "tcp://:0", "--to", "rdma://" + server, "--allow-file", file}
	rpcping(t, append([]string{"bridge"}, flags...)...).want(t, cli.ExitFailed, "--allow-file", "no such file")
	writeFile(t, file, nil)
	b := launchBridge(t, 1, flags...)
	wantState("READY=1")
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
