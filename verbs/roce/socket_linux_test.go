package roce_test

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"testing"

	"github.com/xprtrdma/xprtrdma/internal/loopback"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/roce"
	"github.com/xprtrdma/xprtrdma/verbs/verbstest"
	"golang.org/x/sys/unix"
)

// defaultLimit is net.core.rmem_max as Linux ships it.
const defaultLimit = 212992

func freeAddr() string { return loopback.Addr().String() + ":0" }

func TestConformance(t *testing.T) {
	t.Parallel()
	for name, cfg := range map[string]roce.Config{
		"Default": {},
		"Modest":  {ReceiveBuffer: defaultLimit, MTU: 1024, NoGSO: true, NoPolling: true, TrafficClass: 0x68},
	} {
		t.Run(name, func(t *testing.T) {
			verbstest.TestProvider(t, func(*testing.T) verbstest.Network {
				return verbstest.Network{Client: roce.New(&cfg), Server: roce.New(&cfg), Addr: freeAddr()}
			}, nil)
		})
	}
}

func TestIPv6Socket(t *testing.T) {
	p := roce.New(&roce.Config{TrafficClass: 0x68})
	l, err := p.Listen(t.Context(), "[::1]:0")
	if errors.Is(err, syscall.EADDRINUSE) || errors.Is(err, syscall.EADDRNOTAVAIL) || errors.Is(err, syscall.EAFNOSUPPORT) {
		t.Skip("the one IPv6 loopback address is not to be had:", err)
	}
	check(t, err)
	defer l.Close()
	client, server := connect(t, p, l)
	writeAndReadBack(client, server, 1<<20+1)
}

func bindRoCEPort(a netip.Addr) (*net.UDPConn, error) {
	return net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(a, 4791)))
}

func TestErrorsNameTheirCause(t *testing.T) {
	p := roce.New(nil)
	bare := loopback.Addr().String()
	_, result := dial(t, p, bare+":20049")
	wantError(t, <-result, verbs.ErrRefused, "does not run RoCE")
	wantError(t, p.Probe(t.Context(), bare), verbs.ErrRefused, "does not run RoCE")

	taken := listen(t, p, freeAddr()).Info().LocalAddr
	_, result = dial(t, p, taken.Addr().String()+":7")
	wantError(t, <-result, verbs.ErrRefused, "nothing listens on RDMA port 7")
	check(t, p.Probe(t.Context(), taken.Addr().String()+":7"))
	_, err := p.Listen(t.Context(), taken.String())
	wantError(t, err, syscall.EADDRINUSE, "another listener")

	other := loopback.Addr()
	defer must(bindRoCEPort(other)).Close()
	_, err = p.Listen(t.Context(), other.String()+":0")
	wantError(t, err, syscall.EADDRINUSE, "UDP port 4791")
	_, err = roce.New(&roce.Config{Source: other}).Resolve(t.Context(), taken.String(), verbs.QPConfig{})
	wantError(t, err, syscall.EADDRINUSE, "another local address")
}

func TestSocketGoesWithItsLastUser(t *testing.T) {
	l := listen(t, roce.New(nil), freeAddr())
	client, server := connect(t, roce.New(nil), l)
	l.Close()
	writeAndReadBack(client, server, 100)
	for _, e := range []*end{client, server} {
		local := e.Info().LocalAddr.Addr()
		if c, err := bindRoCEPort(local); err == nil {
			c.Close()
			t.Fatalf("%v is free while it has a user", local)
		}
		e.Close()
		must(bindRoCEPort(local)).Close()
	}
}

func TestThousandConnections(t *testing.T) {
	skipIfShort(t)
	const n = 1000
	cfg := &roce.Config{ReceiveBuffer: defaultLimit}
	p, l := roce.New(cfg), listen(t, roce.New(cfg), freeAddr())
	goroutines := runtime.NumGoroutine()
	var clients, servers []*end
	for range n {
		client, server := connect(t, p, l)
		clients, servers = append(clients, client), append(servers, server)
	}
	if grown := runtime.NumGoroutine() - goroutines; grown > n/10 {
		t.Errorf("%d connections hold %d goroutines", n, grown)
	}
	data := noise(20000)
	var bufs [][]byte
	for i := range n {
		bufs = append(bufs, servers[i].postRecv(len(data)))
		clients[i].post(verbs.SendWR{}, data)
	}
	for i := range n {
		clients[i].await(clients[i].sent, verbs.StatusSuccess)
		if servers[i].await(servers[i].received, verbs.StatusSuccess); !bytes.Equal(bufs[i], data) {
			t.Fatalf("connection %d received other bytes", i)
		}
	}
}

func TestNoAllocation(t *testing.T) {
	client, server := connect(t, roce.New(nil), listen(t, roce.New(nil), freeAddr()))
	buf := noise(40000)
	_, region := server.expose(make([]byte, len(buf)))
	write, read := at(verbs.OpWrite, region, 0), at(verbs.OpRead, region, 0)
	send := verbs.SendWR{Flags: verbs.Signaled, Done: client.onSend, SGL: [][]byte{buf[:100]}}
	write.SGL, read.SGL = [][]byte{buf}, [][]byte{make([]byte, len(buf))}
	write.Next, read.Next = &read, &send
	recv := verbs.RecvWR{Buf: make([]byte, 100), Done: server.onRecv}
	allocs := testing.AllocsPerRun(500, func() {
		must(server.PostRecv(&recv))
		must(client.PostSend(&write))
		if (<-server.received).Status != verbs.StatusSuccess || (<-client.sent).Status != verbs.StatusSuccess {
			t.Fatal(client.Err())
		}
	})
	if allocs != 0 {
		t.Errorf("%v allocations for a Write, a Read and a Send", allocs)
	}
}

// A server's reply cache knows a client by its address.
func TestLoopbackClientKeepsItsAddress(t *testing.T) {
	l := listen(t, roce.New(nil), freeAddr())
	var from [2]netip.Addr
	for i := range from {
		client, server := connect(t, roce.New(nil), l)
		from[i] = server.Info().RemoteAddr.Addr()
		client.Close()
		server.Close()
	}
	if from[0] != from[1] {
		t.Errorf("the client came from %v and then from %v", from[0], from[1])
	}
}

// inOwnNetwork runs the test again in a new network namespace, and reports whether
// this is that run.
func inOwnNetwork(t *testing.T) bool {
	const mark = "ROCE_TEST_OWN_NETWORK"
	if os.Getenv(mark) != "" {
		return true
	}
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$", "-test.timeout=1m")
	cmd.Env = append(os.Environ(), mark+"=1")
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
	}
	out, err := cmd.CombinedOutput()
	if cmd.Process == nil {
		t.Skipf("this user cannot make a network namespace: %v", err)
	}
	if err != nil {
		t.Errorf("%v: %s", err, out)
	}
	return false
}

// setInterface makes an ioctl about a link.
func setInterface(t *testing.T, name string, request uint, fill func(*unix.Ifreq)) {
	fd, req := must(unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)), must(unix.NewIfreq(name))
	defer unix.Close(fd)
	fill(req)
	check(t, unix.IoctlIfreq(fd, request, req))
}

func TestWildcardListenerFollowsAddresses(t *testing.T) {
	if !inOwnNetwork(t) {
		return
	}
	setInterface(t, "lo", unix.SIOCSIFFLAGS, func(r *unix.Ifreq) { r.SetUint16(unix.IFF_UP) })
	l := listen(t, roce.New(nil), ":20049")
	setInterface(t, "lo:1", unix.SIOCSIFADDR, func(r *unix.Ifreq) { check(t, r.SetInet4Addr([]byte{192, 0, 2, 2})) })
	p := roce.New(&roce.Config{Source: netip.MustParseAddr("127.0.0.2")})
	for p.Probe(t.Context(), serverAddr) != nil { // until the listener has heard of the address
		runtime.Gosched()
	}
	for {
		client, result := dial(t, p, serverAddr)
		ctx, cancel := context.WithCancel(t.Context())
		go func() {
			if <-result != nil { // It has the socket, and not yet the port.
				cancel()
			}
		}()
		request, err := l.Accept(ctx)
		cancel()
		if client.Close(); err == nil {
			request.Reject()
			return
		}
	}
}
