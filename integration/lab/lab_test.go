//go:build lab

package lab_test

import (
	"net"
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

func TestHarness(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		if out, status := g.Start(t, "echo -n \"it's\"; false; echo on").Wait(t); out != "it's" || status != 1 {
			t.Errorf("got %q, %d", out, status)
		}
		g.Start(t, "echo up; sleep 1000").WaitFor(t, "up")
		if got := lab.Run(t, "id", "-u"); got != "65534" {
			t.Error(got)
		}
		g.SetMTU(t, 1500)
		t.Log(g.Run(t, "ibv_devinfo | grep mtu; ip a show eth0; %s -c 'echo hi'", g.Install(t, "/bin/dash")))
		c := g.Capture(t)
		tr := g.Trace(t, "rpcrdma:*")
		g.Run(t, "mount -t nfs -o vers=3,proto=rdma,port=20049 %s:/export /mnt; umount /mnt", g.Addr)
		ev := tr.Stop(t)
		t.Log(len(ev), ev[len(ev)/2])
		conn, err := net.Dial("tcp", net.JoinHostPort(g.Addr6, "2049"))
		if err != nil {
			t.Fatal(err)
		}
		conn.Close()
		t.Log(c.Decode(t, "tcp", "tcp.dstport", "ip.src"))
		t.Log(g.Drop(t, 100)())
		if strings.Contains(g.KernelLog(t), "Linux version") {
			t.Error("log")
		}
	})
}
