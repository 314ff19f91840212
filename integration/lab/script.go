//go:build linux

package lab

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// scriptPort is where guest-init takes scripts.
const scriptPort = "2323"

// Run runs a bash script in the guest, with -e and -o pipefail, and returns
// what it printed. The test ends unless it succeeds. With args, script is a
// format for [fmt.Sprintf].
func (g *Guest) Run(t testing.TB, script string, args ...any) string {
	t.Helper()
	return g.Start(t, script, args...).Success(t)
}

// Start is like [Guest.Run], but does not wait. If the script is still
// running when the test ends, it is killed with its children.
func (g *Guest) Start(t testing.TB, script string, args ...any) *Process {
	t.Helper()
	if len(args) > 0 {
		script = fmt.Sprintf(script, args...)
	}
	p, err := g.start(script)
	if err != nil {
		t.Fatalf("lab: %v", err)
	}
	t.Cleanup(func() { p.stop(t) })
	return p
}

func (g *Guest) start(script string) (*Process, error) {
	if !g.m.running() {
		return nil, g.died()
	}
	conn, err := net.DialTimeout("tcp", net.JoinHostPort(g.Addr, scriptPort), patience())
	if err != nil {
		return nil, err
	}
	// The script leads a session of its own, and first prints its ID, so that a signal can reach all of it.
	_, err = io.WriteString(conn, "exec setsid bash -e -o pipefail -c "+Quote("echo $$\n"+script))
	if err = errors.Join(err, conn.(*net.TCPConn).CloseWrite()); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	r := bufio.NewReader(guestReader{g, conn})
	session, err := r.ReadString('\n')
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	p := newProcess(g.Driver+" guest: "+script, func(sig syscall.Signal) error {
		kill, err := g.start(fmt.Sprintf("pkill -%d -s %s", sig, session))
		if err == nil {
			<-kill.done
		}
		return err
	})
	go func() {
		status, err := relay(p, r)
		conn.Close() // before the script is seen to end, for tests that count descriptors
		p.finish(status, err)
	}()
	return p, nil
}

// relay records what a script prints, and returns its exit status.
func relay(p *Process, r *bufio.Reader) (int, error) {
	for {
		line, err := r.ReadString('\n')
		rest, exit, _ := cutLast(line, "lab-exit:")
		if status, bad := strconv.Atoi(strings.TrimSpace(exit)); bad == nil {
			p.record(rest)
			return status, nil
		}
		p.record(line)
		if err != nil {
			return -1, err
		}
	}
}

func (g *Guest) died() error {
	return fmt.Errorf("the %s guest has died; its console ends:\n%s", g.Driver, g.m.console())
}

// A guestReader fails when the guest dies, which closes no connection.
type guestReader struct {
	g    *Guest
	conn net.Conn
}

func (r guestReader) Read(b []byte) (int, error) {
	for r.g.m.running() {
		if err := r.conn.SetReadDeadline(time.Now().Add(time.Second)); err != nil {
			return 0, err
		}
		if n, err := r.conn.Read(b); !errors.Is(err, os.ErrDeadlineExceeded) {
			return n, err
		}
	}
	return 0, r.g.died()
}
