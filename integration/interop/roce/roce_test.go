//go:build interop

// Package roce_test checks what a real network needs of the providers, against
// rxe and tshark, and with firewall rules for faults.
package roce_test

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/roce"
	"github.com/xprtrdma/xprtrdma/xprt"
)

func TestMain(m *testing.M) { lab.Main(m) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func asRoot(t *testing.T, program string, args ...string) {
	t.Helper()
	lab.StartCommand(t, exec.Command(program, args...)).Success(t)
}

// firewall applies a rule to the packets that enter and leave the tests'
// namespace, until the test ends or remove is called.
func firewall(t *testing.T, table, rule string) (remove func()) {
	t.Helper()
	asRoot(t, "nft", fmt.Sprintf(`table ip %s {
		chain in { type filter hook input priority 0; %[2]s; }
		chain out { type filter hook output priority 0; %[2]s; }
	}`, table, rule))
	remove = func() { asRoot(t, "nft", "flush table ip "+table) }
	t.Cleanup(remove)
	return remove
}

func TestCongestionNotification(t *testing.T) {
	g, rpcping := lab.RXE(t), lab.Build(t, "cmd/rpcping")
	file := g.Run(t, "f=$(mktemp -p /export); head -c 300000 /dev/urandom >$f; chmod 644 $f; echo $f")
	defer g.Run(t, "rm %s", file)
	firewall(t, "marks", "ip saddr "+g.Addr+" udp dport 4791 meta length > 1000 ip ecn set ce")
	capture := g.Capture(t)
	lab.Run(t, rpcping, "nfs", "get", g.Addr+":"+file, lab.TempDir(t)+"/file", "--provider", "roce")

	ours := "ip.src == " + g.Host + " && infiniband"
	qpns := map[string]bool{}
	for _, row := range capture.Decode(t, ours+" && infiniband.bth.opcode < 32", "ip.dsfield.ecn", "infiniband.bth.destqp", "udp.srcport") {
		qpns[row[1]] = true
		if row[0] != "2" {
			t.Fatalf("a packet is not ECN-capable: %q", row)
		}
	}
	if spread := capture.Decode(t, ours+" && udp.srcport >= 49152"); len(spread) == 0 {
		t.Error("every packet came from port 4791")
	}
	cnps := capture.Decode(t, ours+" && infiniband.bth.opcode == 129",
		"infiniband.bth.destqp", "infiniband.bth.psn", "udp.length", "udp.payload", "_ws.malformed", "_ws.col.Info")
	if len(cnps) == 0 {
		t.Fatal("no CNP was sent")
	}
	t.Logf("%d CNPs, such as %q", len(cnps), cnps[0])
	for _, row := range cnps {
		const becn = "40"
		if !qpns[row[0]] || row[1] != "0" || row[2] != "40" || row[3][8:10] != becn || row[4] != "" {
			t.Fatalf("a CNP decodes as %q", row)
		}
	}
}

// dialKnfsd returns a function that makes an empty Write, and says how it ended.
func dialKnfsd(t *testing.T, g *lab.Guest, cfg *roce.Config) (write func() error) {
	qp, err := roce.New(cfg).Resolve(t.Context(), g.Addr+":20049", verbs.QPConfig{})
	check(t, err)
	t.Cleanup(func() { qp.Close() })
	check(t, qp.Connect(t.Context(), verbs.ConnParam{ResponderResources: 1}))
	return func() error {
		done := make(chan struct{})
		if _, err := qp.PostSend(&verbs.SendWR{Op: verbs.OpWrite, Flags: verbs.Signaled, Done: func(*verbs.WC) { close(done) }}); err != nil {
			return err
		}
		<-done
		return qp.Err()
	}
}

func TestLinuxIgnoresARepeatedREQ(t *testing.T) {
	g := lab.RXE(t)
	write := dialKnfsd(t, g, nil)
	check(t, write())
	capture := g.Capture(t)
	remove := firewall(t, "data", "udp dport 4791 @th,64,8 < 32 drop") // all but the CM's packets
	written := make(chan error)
	go func() { written <- write() }()
	time.Sleep(2 * time.Second)
	remove()
	check(t, <-written)
	if len(capture.Decode(t, "infiniband.cm.req")) == 0 {
		t.Error("the REQ was not repeated")
	}
}

func TestLinuxThatHasForgottenIsNoticed(t *testing.T) {
	g := lab.RXE(t)
	write := dialKnfsd(t, g, nil)
	check(t, write())
	remove := firewall(t, "reboot", "udp dport 4791 drop")
	g.Run(t, "knfsd restart")
	time.Sleep(15 * time.Second) // until Linux has stopped repeating its DREQ
	remove()
	start := time.Now()
	err := write()
	t.Logf("after %v: %v", time.Since(start), err)
	if !errors.Is(err, verbs.ErrDisconnected) || !strings.Contains(err.Error(), "may have restarted") {
		t.Fail()
	}
}

// The first address of the name is the server's too, but has no listener on the port.
func TestIBVDialsEveryAddress(t *testing.T) {
	inside, outside := lab.BuildIBV(t, "cmd/rpcping"), lab.Build(t, "cmd/rpcping")
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		g.Run(t, "printf '%%s twice\\n' %s %s >>/etc/hosts", g.Host, g.Host6)
		defer g.Run(t, "sed -i /twice/d /etc/hosts")
		for i, host := range []string{g.Host, "[" + g.Host6 + "]"} {
			lab.Start(t, outside, "serve", "--provider", g.Provider, "--listen", fmt.Sprint(host, ":", 22000+i)).WaitFor(t, g.Provider)
		}
		for port := 22000; port <= 22001; port++ {
			g.Run(t, "RESOLV_MULTI=on %s twice:%d --provider ibv -c 1", g.Install(t, inside), port)
		}
	})
}

func call(ctx context.Context, c *xprt.Client, procedure uint32, size int) error {
	return testprog.NewCall(procedure, size).Make(ctx, c)
}

func TestKilledServer(t *testing.T) {
	const addr = "127.0.9.1:20049"
	rpcping := lab.Build(t, "cmd/rpcping")
	var server *lab.Process
	restart := func() {
		if server != nil {
			server.Signal(t, syscall.SIGKILL)
			server.Wait(t)
		}
		server = lab.Start(t, rpcping, "serve", "--provider", "roce", "--listen", addr)
		server.WaitFor(t, "roce")
	}
	restart()
	c, err := xprt.Dial(t.Context(), roce.New(nil), addr, nil)
	check(t, err)
	defer c.Close()
	check(t, call(t.Context(), c, testprog.Null, 0))

	// Left to time out, the connection would take 14 s and more.
	ctx, cancel := context.WithTimeout(t.Context(), 12*time.Second)
	defer cancel()
	restart()
	start := time.Now()
	check(t, call(ctx, c, testprog.Null, 0))
	t.Logf("an idle client's next call took %v", time.Since(start))

	const sleep = 600 * time.Millisecond
	ended := make(chan error)
	go func() { ended <- call(ctx, c, testprog.Sleep, int(sleep/time.Millisecond)) }()
	time.Sleep(sleep / 3)
	restart()
	start = time.Now()
	check(t, <-ended)
	t.Logf("a call in progress was sent again after %v", time.Since(start)-sleep)
	if n := c.Stats().Reconnects; n != 2 {
		t.Errorf("%d reconnects", n)
	}
}

func TestPathThatPassesOnlySmallPackets(t *testing.T) {
	asRoot(t, "ip", "link", "set", "lo", "mtu", "1500", "gso_max_segs", "1")
	t.Cleanup(func() { asRoot(t, "ip", "link", "set", "lo", "mtu", "65536", "gso_max_segs", "65535") })
	asRoot(t, "nft", "table ip narrow { chain in { type filter hook input priority 0; iif lo meta length > 1000 drop; }; }")
	t.Cleanup(func() { asRoot(t, "nft", "delete table ip narrow") })
	p := roce.New(nil)
	for name, load := range map[string]struct {
		procedure uint32
		size      int
	}{
		"short read": {testprog.Source, 3500}, "read": {testprog.Source, 1 << 18}, "write": {testprog.Sink, 1 << 18},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l, err := xprt.Listen(t.Context(), p, "127.0.9.2:0")
			check(t, err)
			s := &xprt.Server{Handler: new(testprog.Handler)}
			defer s.Close()
			go func() { _ = s.Serve(l) }() // until Close
			c, err := xprt.Dial(t.Context(), p, l.Info().LocalAddr.String(), &xprt.Config{Reconnects: xprt.ReconnectNever})
			check(t, err)
			defer c.Close()
			check(t, call(t.Context(), c, testprog.Null, 0))
			start := time.Now()
			err = call(t.Context(), c, load.procedure, load.size)
			t.Logf("after %v: %v", time.Since(start), err)
			if !errors.Is(err, verbs.ErrMTU) {
				t.Fail()
			}
		})
	}
}
