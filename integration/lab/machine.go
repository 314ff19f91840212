//go:build linux

package lab

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
)

// A machine is one virtual machine, which the lab script boots and stops.
type machine struct {
	driver, provider string
	link             string // LAB_LINK, which decides the tap device and the addresses
	net4, net6       string

	mu        sync.Mutex
	state     string            // the script's directory for this guest
	installed map[string]string // by path outside; nil until booted
	bootErr   error             // a failed boot is not tried again
}

var (
	rxe      = &machine{driver: "rxe", provider: "roce", link: "0", net4: "192.0.2", net6: "2001:db8:"}
	siw      = &machine{driver: "siw", provider: "iwarp", link: "1", net4: "198.51.100", net6: "2001:db8:1:"}
	machines = []*machine{rxe, siw}
)

func scriptPath() string { return filepath.Join(os.Getenv(envRoot), "integration/lab/lab") }

func (m *machine) script(args ...string) *exec.Cmd {
	cmd := exec.Command(scriptPath(), args...)
	cmd.Env = append(os.Environ(), "LAB_NAME="+os.Getenv(envNamespace)+"-"+m.driver, "LAB_LINK="+m.link)
	return cmd
}

func (m *machine) locate() error {
	share, err := output(m.script("share"))
	m.state = filepath.Dir(share)
	return err
}

var buildImage = sync.OnceValue(func() error {
	_, err := output(outside(scriptPath(), "build"))
	return err
})

// boot starts the machine unless it is running.
func (m *machine) boot() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.installed == nil {
		m.installed = map[string]string{}
		if !Inside() {
			m.bootErr = errors.Join(buildImage(), m.locate())
		}
	}
	if m.bootErr == nil && !m.running() {
		clear(m.installed)
		_, m.bootErr = output(m.script("up", m.driver))
	}
	return m.bootErr
}

func (m *machine) running() bool {
	if Inside() {
		return true
	}
	pidFile := filepath.Join(m.state, "pid")
	pid, err := os.ReadFile(pidFile)
	if err != nil {
		return false
	}
	cmdline, err := os.ReadFile("/proc/" + strings.TrimSpace(string(pid)) + "/cmdline")
	return err == nil && strings.Contains(string(cmdline), pidFile)
}

// console returns the end of what the kernel has printed.
func (m *machine) console() string {
	log, err := os.ReadFile(filepath.Join(m.state, "console.log"))
	if err != nil {
		return err.Error()
	}
	return string(log[max(0, len(log)-8<<10):])
}

func (m *machine) remove() error {
	if err := m.locate(); err != nil {
		return err
	}
	if _, err := output(m.script("down")); err != nil {
		return err
	}
	return os.RemoveAll(m.state)
}
