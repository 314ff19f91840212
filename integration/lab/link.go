//go:build linux

package lab

import (
	"fmt"
	"net"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

func (g *Guest) tap() string { return "tap" + g.m.link }

// SetMTU sets the MTU at both ends of the guest's link until the test ends.
func (g *Guest) SetMTU(t testing.TB, mtu int) {
	t.Helper()
	set := func(mtu string) {
		if !Inside() {
			mustOutput(t, exec.Command("ip", "link", "set", g.tap(), "mtu", mtu))
		}
		g.Run(t, "ip link set eth0 mtu %s", mtu)
	}
	before := g.Run(t, "cat /sys/class/net/eth0/mtu")
	t.Cleanup(func() { set(before) })
	set(strconv.Itoa(mtu))
}

var dropCounter = regexp.MustCompile(`counter packets (\d+)`)

// Drop loses percent of the RDMA packets in each direction, until stop is
// called or the test ends. On siw that is all of TCP but the lab's own.
func (g *Guest) Drop(t testing.TB, percent int) (stop func() (dropped int)) {
	t.Helper()
	match := "udp dport 4791"
	if g.m == siw {
		match = fmt.Sprintf("tcp sport != %[1]s tcp dport != %[1]s", scriptPort)
	}
	return g.dropWhere(t, fmt.Sprintf("%s numgen random mod 100 <= %d", match, percent-1))
}

// HoldRedials lets one more TCP connection through to the guest's RDMA port,
// and delays the rest until release is called or the test ends.
func (g *Guest) HoldRedials(t testing.TB) (release func() (dropped int)) {
	t.Helper()
	return g.dropWhere(t, "tcp dport 20049 tcp flags & (syn | ack) == syn numgen inc mod 1000000 > 0")
}

// dropWhere drops the packets on the link that match an nftables expression.
func (g *Guest) dropWhere(t testing.TB, match string) (stop func() (dropped int)) {
	t.Helper()
	table := fmt.Sprint("drop", nextID())
	rules := "table netdev " + table + " {\n"
	for _, hook := range []string{"ingress", "egress"} {
		rules += fmt.Sprintf("chain on_%[1]s { type filter hook %[1]s device %s priority 0; %s counter drop; }\n", hook, g.tap(), match)
	}
	add := exec.Command("nft", "-f", "-")
	add.Stdin = strings.NewReader(rules + "}\n")
	mustOutput(t, add)
	stop = sync.OnceValue(func() (dropped int) {
		listing := mustOutput(t, exec.Command("nft", "list", "table", "netdev", table))
		mustOutput(t, exec.Command("nft", "delete", "table", "netdev", table))
		for _, m := range dropCounter.FindAllStringSubmatch(listing, -1) {
			n, _ := strconv.Atoi(m[1]) // Digits only.
			dropped += n
		}
		return dropped
	})
	t.Cleanup(func() { stop() })
	return stop
}

// A Capture records the packets on a guest's link. What the guest sends to
// its own address does not cross the link.
type Capture struct {
	g      *Guest
	file   string
	tshark *Process
}

// Capture starts a capture, of everything but the lab's own scripts.
func (g *Guest) Capture(t testing.TB) *Capture {
	t.Helper()
	c := &Capture{g: g, file: filepath.Join(TempDir(t), "link.pcapng")}
	c.tshark = StartCommand(t, exec.Command("tshark", "-i", g.tap(), "-B", "64", "-f", "not tcp port "+scriptPort, "-w", c.file,
		"-n", "-l", "-P", "-T", "fields", "-e", "udp.dstport"))
	c.mark(t, 61001)
	return c
}

// mark sends datagrams to an unused port of the guest until one is captured:
// nothing else tells that a capture has begun, or has caught up.
func (c *Capture) mark(t testing.TB, port int) {
	t.Helper()
	conn, err := net.Dial("udp", net.JoinHostPort(c.g.Addr, strconv.Itoa(port)))
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	for start := time.Now(); !strings.Contains(c.tshark.Output(), strconv.Itoa(port)); time.Sleep(100 * time.Millisecond) {
		if !c.tshark.Running() || time.Since(start) > patience() {
			t.Fatalf("tshark captures nothing:\n%s", c.tshark.Output())
		}
		_, _ = conn.Write([]byte("mark")) // The guest refuses them.
	}
}

// Decode stops the capture, and returns tshark's fields for each packet that
// matches a display filter. Several values of one field are joined by commas.
func (c *Capture) Decode(t testing.TB, filter string, fields ...string) [][]string {
	t.Helper()
	if c.tshark.Running() {
		c.mark(t, 61002)
		c.tshark.Signal(t, syscall.SIGINT)
		c.tshark.Success(t)
	}
	args := []string{"-r", c.file, "-n", "-2", "-o", "tcp.try_heuristic_first:TRUE", "-Y", filter, "-T", "fields", "-e", "frame.number"}
	for _, f := range fields {
		args = append(args, "-e", f)
	}
	var rows [][]string
	for line := range strings.Lines(mustOutput(t, exec.Command("tshark", args...))) {
		row := make([]string, len(fields))
		copy(row, strings.Split(strings.TrimSuffix(line, "\n"), "\t")[1:])
		rows = append(rows, row)
	}
	return rows
}
