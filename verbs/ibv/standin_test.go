//go:build ibv && cgo && linux

package ibv

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/standin"
	"github.com/xprtrdma/xprtrdma/verbs"
)

// TestStandIns runs this package's tests again on the stand-in for each driver.
func TestStandIns(t *testing.T) {
	if os.Getenv(envAddr) != "" {
		t.Skip("there is a device to test")
	}
	library := standin.Build(t)
	drivers := standin.Drivers
	if testing.Short() {
		drivers = []string{"mlx5", "irdma"}
	}
	for _, driver := range drivers {
		t.Run(driver, func(t *testing.T) {
			t.Parallel()
			// These need sysfs, or a kernel that pins memory.
			cmd := library.Command(driver, ".", "-test.skip", "^Test(Devices|Memlock|ReadOnlyMemory)$", fmt.Sprint("-test.short=", testing.Short()))
			cmd.Env = append(cmd.Env, envAddr+"="+standin.Addr)
			if out, err := cmd.CombinedOutput(); err != nil || !bytes.Contains(out, []byte("--- PASS: TestDriverLimits")) {
				for line := range strings.Lines(string(out)) {
					if !strings.Contains(line, "=== RUN") && !strings.Contains(line, "--- PASS") && !strings.Contains(line, "--- SKIP") {
						t.Log(strings.TrimSpace(line))
					}
				}
				t.Error(err)
			}
		})
	}
}

func findStandIn(t *testing.T) target {
	if standin.Driver() == "" {
		t.Skip("TestStandIns runs this")
	}
	return findTarget(t)
}

func capsFor(t *testing.T, d target, depth int) verbs.Caps {
	q, err := New(nil).Resolve(t.Context(), d.anyPort(), verbs.QPConfig{SendDepth: depth, RecvDepth: depth})
	must(t, err)
	defer q.Close()
	return q.Info().Caps
}

func TestDriverLimits(t *testing.T) {
	d := findStandIn(t)
	type limits struct{ recvDepth, sges, readSGEs, inline int }
	want := map[string]limits{
		"mlx5":       {16384, 16, 16, 192},
		"mlx5_ib":    {16384, 16, 16, 192},
		"irdma":      {4063, 13, 13, 96},
		"irdma_roce": {4063, 13, 13, 96},
		"i40iw":      {1023, 3, 1, 48},
		"bnxt_re":    {16384, 6, 6, 0},
		"cxgb4":      {8191, 16, 1, 192},
		"rdmavt":     {16383, 16, 16, 0},
	}[standin.Driver()]
	c := capsFor(t, d, 1<<20)
	if got := (limits{c.RecvDepth, c.MaxSGE, c.MaxReadSGE, c.MaxInline}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}

	standin.SetFault(t, "stingy")
	c = capsFor(t, d, 4096)
	if c.SendDepth != 4096 || c.RecvDepth != 127 || c.MaxSGE != 2 || c.MaxInline > 24 {
		t.Errorf("a driver that gives little: %+v", c)
	}
}

// useEverything takes every step of set-up, and returns the errors of both ends.
func useEverything(ctx context.Context, d target) error {
	p := New(&Config{TrafficClass: 104, ACKTimeout: time.Second})
	l, err := p.Listen(ctx, d.anyPort())
	if err != nil {
		return err
	}
	defer l.Close()
	client, err := p.Resolve(ctx, l.Info().LocalAddr.String(), verbs.QPConfig{})
	if err != nil {
		return err
	}
	defer client.Close()
	if _, err := client.PostRecv(&verbs.RecvWR{Buf: make([]byte, 8)}); err != nil {
		return err
	}
	if _, err := client.AllocMR(); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	accepted := make(chan error, 1)
	go func() {
		var server verbs.QP
		r, err := l.Accept(ctx)
		if err == nil {
			server, err = r.Open(verbs.QPConfig{})
		}
		if err == nil {
			err = server.Connect(ctx, verbs.ConnParam{})
			if err == nil {
				<-ctx.Done()
			}
			server.Close()
		}
		accepted <- err
	}()
	if err = client.Connect(ctx, verbs.ConnParam{}); err == nil {
		_, err = client.PostSend(&verbs.SendWR{Op: verbs.OpWrite})
		err = errors.Join(err, client.Err())
	}
	if errors.Is(err, verbs.ErrRejected) {
		return <-accepted
	}
	cancel()
	if <-accepted; err != nil {
		return err
	}
	datagrams, err := p.OpenDatagram(context.WithoutCancel(ctx), netip.MustParseAddr(d.host), 1, verbs.QPConfig{})
	if err == nil {
		datagrams.Close()
	}
	return err
}

func TestEachStepNamesItself(t *testing.T) {
	d := findStandIn(t)
	steps := map[string]string{
		"rdma_create_id":          "create a connection ID",
		"option-afonly":           "keep a listener to one address family",
		"option-tos":              "set the traffic class",
		"rdma_bind_addr":          "bind " + d.anyPort(),
		"ibv_query_device":        "query " + d.name,
		"rdma_listen":             "listen on " + d.anyPort(),
		"rdma_resolve_addr":       "find the link address of " + d.host,
		"rdma_resolve_route":      "find a path to " + d.host,
		"ibv_alloc_pd":            "allocate a protection domain",
		"ibv_create_comp_channel": "create a completion channel",
		"ibv_create_cq":           "create a completion queue on " + d.name,
		"req_notify_cq":           "arm the completion queue",
		"ibv_create_qp":           "create a queue pair on " + d.name,
		"ibv_reg_mr_iova2":        "ibv: register ",
		"post_recv":               "post Receives",
		"rdma_connect":            "ibv: connect: ",
		"rdma_accept":             "ibv: accept: ",
		"post_send":               "post send requests",
		"ibv_query_port":          "query a port of " + d.name,
	}
	if !d.iwarp {
		steps["option-ack-timeout"] = "set the ACK timeout"
	}
	if windows, _ := d.useWindows(automatic); windows {
		steps["alloc_mw"] = "allocate a memory window"
	}
	if standin.Driver() == "mlx5" {
		steps["ibv_modify_qp"] = "enable a datagram queue pair"
	}
	for fault, words := range steps {
		t.Run(fault, func(t *testing.T) {
			standin.SetFault(t, fault)
			wantError(t, useEverything(t.Context(), d), syscall.ENOTRECOVERABLE, words)
		})
	}
}

// Only memory that stays registered, and that no ordered Write can reach, is relaxed.
func TestRelaxedOrdering(t *testing.T) {
	findStandIn(t)
	eachMode(t, func(t *testing.T, d target, p *Provider) {
		source, pinned := randomize(alloc(t, p, 1<<20)), alloc(t, p, 1<<20)
		client, server := connect(t, p, d.anyPort(), d.host)
		before := standin.Count()
		r := server.expose(pinned, verbs.RemoteWrite)
		client.do(rdma(verbs.OpWrite, server.expose(make([]byte, 1<<20), verbs.RemoteWrite), make([]byte, 1<<20)))
		if n := standin.Count().RelaxedRegs - before.RelaxedRegs; n != 0 {
			t.Errorf("%d registrations for keys and single requests are relaxed", n)
		}
		client.do(rdma(verbs.OpWrite, r, source))
		if n := standin.Count().RelaxedRegs - before.RelaxedRegs; n != 1 {
			t.Errorf("%d registrations of an arena are relaxed, want 1", n)
		}
	})
	eachMode(t, func(t *testing.T, d target, p *Provider) {
		standin.SetFault(t, "no-relaxed")
		source, sink := randomize(alloc(t, p, 1<<20)), make([]byte, 1<<20)
		client, server := connect(t, p, d.anyPort(), d.host)
		client.do(rdma(verbs.OpWrite, server.expose(sink, verbs.RemoteWrite), source))
		if !bytes.Equal(source, sink) {
			t.Error("where the driver refuses relaxed ordering, the bytes differ")
		}
	})
}

func TestReadDepthOver8Bits(t *testing.T) {
	d := findStandIn(t)
	for fault, want := range map[string]int{"depth-264": 8, "depth-256": 0} {
		t.Run(fault, func(t *testing.T) {
			standin.SetFault(t, fault)
			l, err := New(nil).Listen(t.Context(), d.anyPort())
			must(t, err)
			defer l.Close()
			q, err := New(nil).Resolve(t.Context(), l.Info().LocalAddr.String(), verbs.QPConfig{})
			must(t, err)
			defer q.Close()
			ctx, cancel := context.WithCancelCause(t.Context())
			go func() { cancel(q.Connect(ctx, verbs.ConnParam{ResponderResources: 64})) }()
			r, err := l.Accept(ctx)
			must(t, err)
			r.Reject()
			<-ctx.Done()
			if got, note := r.Info().Peer.ResponderResources, q.Info().Note; got != want || strings.Contains(note, "Read depth") != (want == 0) {
				t.Errorf("the depth is %d, with the note %q", got, note)
			}
		})
	}
}

// cxgb4's stand-in ends the connection for an empty message with key 0.
func TestEmptyMessagesAvoidKeyZero(t *testing.T) {
	d := findTarget(t)
	client, _ := connect(t, New(nil), d.anyPort(), d.host)
	client.do(&verbs.SendWR{Op: verbs.OpRead})
	client.post(&verbs.SendWR{Op: verbs.OpWrite})
	client.expose(make([]byte, 8), verbs.RemoteRead) // in per-call mode, an empty Write vouches for that one
	must(t, client.Err())
}

func TestPostAfterHangUp(t *testing.T) {
	d := findStandIn(t)
	if !d.iwarp {
		t.Skip("only an iWARP queue pair stops by itself")
	}
	for _, post := range []func(*end){
		func(e *end) { e.post(&verbs.SendWR{}) },
		func(e *end) { e.receive(nil) },
	} {
		client, server := connect(t, New(nil), d.anyPort(), d.host)
		standin.SetFault(t, "quiet-hang-up")
		must(t, server.Close())
		post(client)
		<-client.Done()
		wantError(t, client.Err(), verbs.ErrDisconnected)
	}
}

// The stand-in aborts if a window is freed while its bind can still run.
func TestCloseWithABindInFlight(t *testing.T) {
	d := findStandIn(t)
	if windows, _ := d.useWindows(automatic); !windows {
		t.Skip("no windows")
	}
	for _, recovers := range []bool{true, false} {
		client, _ := connect(t, New(nil), d.anyPort(), d.host)
		m, err := client.AllocMR()
		must(t, err)
		_, err = m.Map(make([]byte, 8), verbs.RemoteWrite)
		must(t, err)
		standin.SetFault(t, "stall")
		client.post(&verbs.SendWR{Op: verbs.OpRegMR, MR: m})
		if recovers {
			standin.SetFault(t, "")
		}
		must(t, m.Close())
		if err := client.Err(); (err == nil) != recovers {
			t.Errorf("the queue recovers: %t; the connection's error is %v", recovers, err)
		}
	}
}

// No completion has shown that the bind ran, and the poller is busy with the handler.
func TestCloseInAHandler(t *testing.T) {
	eachMode(t, func(t *testing.T, d target, p *Provider) {
		client, server := connect(t, p, d.anyPort(), d.host)
		m, err := client.AllocMR()
		must(t, err)
		_, err = m.Map(make([]byte, 8), verbs.RemoteWrite)
		must(t, err)
		closed := make(chan error, 1)
		_, err = client.PostRecv(&verbs.RecvWR{Done: func(*verbs.WC) {
			server.post(&verbs.SendWR{}) // whose Receive completes while Close waits
			closed <- m.Close()
		}})
		must(t, err)
		client.receive(nil)
		client.post(&verbs.SendWR{Op: verbs.OpRegMR, MR: m})
		server.post(&verbs.SendWR{})
		must(t, <-closed)
		client.wait()
		client.do(&verbs.SendWR{Op: verbs.OpWrite})
	})
}

func TestAddressHandlesAreReplaced(t *testing.T) {
	d := findTarget(t)
	opened, err := New(nil).OpenDatagram(t.Context(), netip.MustParseAddr(d.host), 1, verbs.QPConfig{})
	if errors.Is(err, errors.ErrUnsupported) {
		t.Skip(err)
	}
	must(t, err)
	q, to := opened.(datagramQP), opened.Local()
	e := newEnd(t, q.qp)
	send := func(age time.Duration) *route {
		e.do(&verbs.SendWR{To: &to})
		q.mu.Lock()
		defer q.mu.Unlock()
		r := q.datagrams.routes[to.Addr]
		r.made = time.Now().Add(-age)
		return r
	}
	first := send(-time.Hour)
	if send(routeLifetime) != first || send(-time.Hour) == first {
		t.Error("a handle must be kept while it is young, and replaced when it is old")
	}
	if send(0); len(q.datagrams.replaced) > 0 {
		t.Error("the old handle has not been freed")
	}
}
