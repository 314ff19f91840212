//go:build lab

// Package mount_test has Linux's NFS client mount our servers and gateways.
package mount_test

import (
	"errors"
	"fmt"
	"net"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt"
)

func TestMain(m *testing.M) { lab.Main(m) }

// A mount is an NFS mount in a guest.
type mount struct {
	g   *lab.Guest
	dir string
}

func mountNFS(t *testing.T, g *lab.Guest, options, source string) *mount {
	t.Helper()
	m := &mount{g, g.Run(t, "mktemp -d -p /run")}
	t.Cleanup(func() { m.unmount(t) })
	g.Run(t, "mount -t nfs -o retry=0,%s %s %s", options, source, m.dir)
	return m
}

// v3Options suit a server with no portmapper, lock manager or ACLs.
const v3Options = "vers=3,proto=rdma,mountproto=tcp,nolock,noacl"

// mountV3 mounts such a server at the tests' end of the link.
func mountV3(t *testing.T, g *lab.Guest) *mount {
	t.Helper()
	return mountNFS(t, g, v3Options+",port=20049,mountport=20048", g.Host+":/")
}

func (m *mount) unmount(t *testing.T) {
	t.Helper()
	m.g.Run(t, "if grep -q ' %[1]s ' /proc/mounts; then timeout 60 umount -i %[1]s || umount -i -f -l %[1]s; fi", m.dir)
}

// run runs a script in the mount's directory.
func (m *mount) run(t *testing.T, script string) string {
	t.Helper()
	return m.start(t, script).Success(t)
}

func (m *mount) start(t *testing.T, script string) *lab.Process {
	t.Helper()
	return m.g.Start(t, "cd %s\n%s", m.dir, script)
}

// xprtStats is the kernel's counters, summed over a mount's RDMA transports.
type xprtStats struct {
	Transports, Connects, BadXIDs, BadReplies  int
	ReadSegments, WriteSegments, ReplySegments int
}

func (m *mount) stats(t *testing.T) (s xprtStats) {
	t.Helper()
	lines := m.g.Run(t, `awk '$1 == "device" { ours = $5 == "%s" } ours && $1 == "xprt:" && $2 == "rdma"' /proc/self/mountstats`, m.dir)
	for line := range strings.Lines(lines) {
		numbers := strings.Fields(line)[2:]
		s.Transports++
		for position, sum := range map[int]*int{3: &s.Connects, 8: &s.BadXIDs, 11: &s.ReadSegments, 12: &s.WriteSegments, 13: &s.ReplySegments, 20: &s.BadReplies} {
			n, err := strconv.Atoi(numbers[position-1])
			if err != nil {
				t.Fatal(err)
			}
			*sum += n
		}
	}
	return s
}

// checkHealthy checks that each transport connected once and met nothing bad.
func (m *mount) checkHealthy(t *testing.T, transports int) xprtStats {
	t.Helper()
	s := m.stats(t)
	t.Logf("mountstats: %+v", s)
	if s.Transports != transports || s.Connects != transports || s.BadXIDs != 0 || s.BadReplies != 0 {
		t.Errorf("mountstats has %+v; want %d transports with one connect each, no bad XID and no bad reply", s, transports)
	}
	return s
}

// A shell runs a script in some directory, and returns its output.
type shell func(t *testing.T, script string) string

func guestShell(g *lab.Guest, dir string) shell {
	return func(t *testing.T, script string) string {
		t.Helper()
		return g.Run(t, "cd %s\n%s", dir, script)
	}
}

func hostShell(dir string) shell {
	return func(t *testing.T, script string) string {
		t.Helper()
		cmd := exec.Command("bash", "-e", "-o", "pipefail", "-c", script)
		cmd.Dir = dir
		cmd.Env = append(cmd.Environ(), "LC_ALL=C")
		return lab.StartCommand(t, cmd).Success(t)
	}
}

// listen listens for RDMA from the guest, in this process.
func listen(t *testing.T, g *lab.Guest) verbs.Listener {
	t.Helper()
	p, err := provider.New(g.Provider, nil)
	if err != nil {
		t.Fatal(err)
	}
	l, err := xprt.Listen(t.Context(), p, g.Host)
	if err != nil {
		t.Fatal(err)
	}
	return l
}

// listenTCP listens on a port of the tests' end of the guest's link, until the test ends.
func listenTCP(t *testing.T, g *lab.Guest, port int) net.Listener {
	t.Helper()
	l, err := net.Listen("tcp", fmt.Sprintf("%s:%d", g.Host, port))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Close() })
	return l
}

// serve runs a server, and stops it when the test ends.
func serve(t testing.TB, run, stop func() error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		_ = run() // It says only that the server was stopped.
	}()
	t.Cleanup(func() {
		if err := stop(); err != nil && !errors.Is(err, net.ErrClosed) {
			t.Error(err)
		}
		<-done
	})
}
