package doctor

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"runtime"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/terminal"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/packetio"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/ibv"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// describeBuild adds what a bug report needs besides the host's own findings.
func (d *doctor) describeBuild(h host) {
	kernel, _ := fs.ReadFile(h.root, "proc/sys/kernel/osrelease") // only Linux has it
	d.add(finding{Check: "versions", Verdict: neutral, Text: strings.TrimSpace(
		fmt.Sprintf("rpcping %s, %s, %s/%s %s", d.Version(), runtime.Version(), runtime.GOOS, runtime.GOARCH, kernel))})
}

// selfTest runs both ends of a connection on ip, in each registration mode. With
// no ip it does so on each interface that a card has.
func (d *doctor) selfTest(ctx context.Context, ip string) error {
	name := d.ProviderName
	if name == "auto" {
		name = "ibv"
	}
	ips := []string{ip}
	if ip == "" {
		var err error
		if ips, err = d.cardAddresses(ctx, name); err != nil {
			d.add(finding{Check: "self-test", Verdict: bad, Text: cli.Wording{}.Of(err)})
			return fmt.Errorf("self-test: %w", err)
		}
	}
	var failed []string
	for _, ip := range ips {
		cfg := d.ProviderConfig
		for again := true; again && ctx.Err() == nil; cfg.NoWindows = true {
			mode, ok := d.testMode(ctx, name, &cfg, ip)
			if !ok {
				failed = append(failed, strings.TrimSpace(ip+" "+mode))
			}
			// The default mode may have failed before it could be told.
			again = name == "ibv" && !cfg.NoWindows && mode != "per-call"
		}
	}
	if len(failed) > 0 && ctx.Err() == nil {
		return fmt.Errorf("the self-test failed on %s", strings.Join(failed, " and on "))
	}
	return ctx.Err()
}

// cardAddresses returns the first address of each interface on which the provider
// can listen.
func (d *doctor) cardAddresses(ctx context.Context, name string) (ips []string, err error) {
	if name != "ibv" {
		return []string{"127.0.0.1"}, nil
	}
	if _, err := ibv.Devices(); err != nil {
		return nil, err
	}
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	for _, link := range interfaces {
		addrs, _ := link.Addrs() // one that has gone has none
		for _, a := range addrs {
			prefix, err := netip.ParsePrefix(a.String())
			if err != nil || !prefix.Addr().IsGlobalUnicast() {
				continue
			}
			l, err := ibv.New(nil).Listen(ctx, netip.AddrPortFrom(prefix.Addr(), 0).String())
			if err == nil {
				l.Close()
			}
			if !errors.Is(err, ibv.ErrNoDevice) { // the test will report any other error
				ips = append(ips, prefix.Addr().String())
				break
			}
		}
	}
	if len(ips) == 0 {
		return nil, errors.New("no card's interface has an IP address: see rdma link, and give it one with ip address add")
	}
	return ips, nil
}

// A trial is a client and a server of the test program, on one provider.
type trial struct {
	provider verbs.Provider
	client   *xprt.Client

	// The handler passes the next call that it gets through hold, if that has room.
	hold chan func()
}

// testMode prints one section of the report, and returns the registration mode
// if it got as far as a connection.
func (d *doctor) testMode(ctx context.Context, name string, cfg *provider.Config, ip string) (mode string, ok bool) {
	title := fmt.Sprintf("Self-test of %s on %s", name, ip)
	if cfg.NoWindows {
		title += ", without windows"
	}
	d.Printf("\n%s\n", d.Stdout.Paint(terminal.Bold, title))
	t := &trial{hold: make(chan func(), 1)}
	server := d.Server(xprt.HandlerFunc(t.serve))
	defer server.Close()
	info, err := t.start(ctx, d, server, name, cfg, ip)
	if err != nil {
		d.add(finding{Check: "connect", Verdict: bad, Text: cli.Wording{}.Of(err)})
		return "", false
	}
	defer t.client.Close()
	caps := info.Verbs.Caps
	d.add(finding{Check: "connect", Verdict: good, Text: fmt.Sprintf(
		"registration %s, MTU %d, queues of %d and %d, %d SGEs, %d bytes inline, %d Reads at once",
		info.Verbs.Registration, info.Verbs.MTU, caps.SendDepth, caps.RecvDepth, caps.MaxSGE, caps.MaxInline, info.Verbs.Peer.InitiatorDepth)})
	if info.Verbs.Note != "" {
		d.add(finding{Check: "note", Verdict: neutral, Text: info.Verbs.Note})
	}
	ok = true
	for _, step := range t.steps(info) {
		if ctx.Err() != nil {
			break
		}
		stepCtx, cancel := context.WithTimeout(ctx, d.Timeout)
		f := finding{Check: step.name, Verdict: good}
		if f.Text, err = step.run(stepCtx); err != nil {
			f.Verdict, f.Text, ok = bad, d.Explain(err).Error(), false
		}
		cancel()
		d.add(f)
	}
	return info.Verbs.Registration, ok
}

func (t *trial) start(ctx context.Context, d *doctor, server *xprt.Server, name string, cfg *provider.Config, ip string) (info xprt.ConnInfo, err error) {
	if t.provider, err = provider.New(name, cfg); err != nil {
		return info, err
	}
	l, err := xprt.Listen(ctx, t.provider, net.JoinHostPort(ip, "0"))
	if err != nil {
		return info, err
	}
	go func() { _ = server.Serve(l) }() // the client reports a listener that fails
	clientCfg := d.ClientConfig()
	clientCfg.Reconnects = 2 // a card ends the connection for the cancelled call
	t.client, info, err = cli.Connect(ctx, t.provider, l.Info().LocalAddr.String(), clientCfg)
	return info, err
}

func (t *trial) serve(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	select {
	case wait := <-t.hold:
		wait()
	default:
	}
	new(testprog.Handler).ServeRPC(ctx, req, resp)
}

type selfTestStep struct {
	name string
	run  func(context.Context) (text string, err error)
}

func (t *trial) steps(info xprt.ConnInfo) []selfTestStep {
	// These lie on either side of the size up to which ibv copies a buffer.
	small := max(info.InlineSend, info.InlineRecv) + 1
	sizes := []int{small, small + 64<<10, 1 << 20}
	return []selfTestStep{
		{"inline", t.kind(testprog.Echo, []int{0, 1, 200, 701}, func(s xprt.Stats) uint64 { return s.Calls })},
		{"Read chunk", t.kind(testprog.Sink, sizes, func(s xprt.Stats) uint64 { return s.ReadChunks })},
		{"Write chunk", t.kind(testprog.Source, sizes, func(s xprt.Stats) uint64 { return s.WriteChunks })},
		{"both at once", t.kind(testprog.Echo, sizes, func(s xprt.Stats) uint64 { return min(s.ReadChunks, s.WriteChunks) })},
		{"long and Reply", t.kind(testprog.Long, sizes, func(s xprt.Stats) uint64 { return min(s.LongCalls, s.ReplyChunks) })},
		{"under load", func(ctx context.Context) (string, error) { return t.load(ctx, small) }},
		{"plain slices", t.plainSlices},
		{"invalidation", t.invalidation},
		{"cancel", func(ctx context.Context) (string, error) { return t.cancel(ctx, small) }},
	}
}

// callInOwnMemory moves a call's chunks to memory from Alloc, which ibv registers
// differently, and makes the call.
func (t *trial) callInOwnMemory(ctx context.Context, c *testprog.Call) error {
	var chunks []*[]byte
	for i := range c.Payloads {
		chunks = append(chunks, &c.Payloads[i].Data)
	}
	for i := range c.Sinks {
		chunks = append(chunks, &c.Sinks[i])
	}
	for _, chunk := range chunks {
		own, err := t.provider.Alloc(max(len(*chunk), 1))
		if err != nil {
			return err
		}
		defer t.provider.Free(own)
		*chunk = own[:copy(own, *chunk)]
	}
	return c.Make(ctx, t.client)
}

// kind returns a step that calls a procedure with each size, and checks by the
// client's counters that the calls took the way that is under test.
func (t *trial) kind(procedure uint32, sizes []int, count func(xprt.Stats) uint64) func(context.Context) (string, error) {
	return func(ctx context.Context) (string, error) {
		before := t.client.Stats()
		for _, size := range sizes {
			c := testprog.NewCall(procedure, size)
			if err := c.Make(ctx, t.client); err != nil {
				return "", fmt.Errorf("%d bytes: %w", size, err)
			}
			if err := t.callInOwnMemory(ctx, c); err != nil {
				return "", fmt.Errorf("%d bytes of the provider's memory: %w", size, err)
			}
		}
		after := t.client.Stats()
		if after.Reconnects > before.Reconnects {
			return "", errors.New("the connection was lost, and the calls succeeded on another; --verbose says why")
		}
		if n := count(after) - count(before); n < uint64(2*len(sizes)) {
			return "", fmt.Errorf("only %d of %d calls went this way", n, 2*len(sizes))
		}
		return fmt.Sprintf("%d to %d bytes", sizes[0], sizes[len(sizes)-1]), nil
	}
}

// load keeps calls in flight until each MR's 8-bit tag has had the chance to wrap.
// Its sinks are the provider's own memory, which ibv registers differently.
func (t *trial) load(ctx context.Context, size int) (string, error) {
	const callers, rounds = 4, 300
	before, start := t.client.Stats().Reconnects, time.Now()
	errs := make([]error, callers)
	var wg sync.WaitGroup
	for i := range callers {
		wg.Go(func() {
			c := testprog.NewCall(testprog.Echo, size)
			if c.Sinks[0], errs[i] = t.provider.Alloc(size); errs[i] != nil {
				return
			}
			defer t.provider.Free(c.Sinks[0])
			for n := 0; n < rounds && errs[i] == nil; n++ {
				errs[i] = c.Make(ctx, t.client)
			}
		})
	}
	wg.Wait()
	if n := t.client.Stats().Reconnects - before; n > 0 {
		errs = append(errs, fmt.Errorf("the connection was lost %s; --verbose says why", units.Plural(n, "time")))
	}
	return fmt.Sprintf("%d calls, %d at a time, in %s", callers*rounds, callers, units.Duration(time.Since(start))), cmp.Or(errs...)
}

// plainSlices reads into memory that the provider has never seen, as most programs do,
// which a device must lock or copy: one read at a time, and then all at once.
func (t *trial) plainSlices(ctx context.Context) (string, error) {
	const reads, size = 16, 1 << 20
	for _, atOnce := range []int{1, reads} {
		var group errgroup.Group
		group.SetLimit(atOnce)
		for range reads {
			group.Go(func() error { return testprog.NewCall(testprog.Source, size).Make(ctx, t.client) })
		}
		if err := group.Wait(); err != nil {
			return "", fmt.Errorf("%d at a time: %w", atOnce, err)
		}
	}
	limit := host{root: packetio.Root}.checkMemlock().Text
	return fmt.Sprintf("%d reads of %s, one by one and at once; memlock: %s", reads, units.ExactSize(size), limit), nil
}

func (t *trial) invalidation(context.Context) (string, error) {
	s := t.client.Stats()
	text := fmt.Sprintf("of %d keys, %d were invalidated here and %d by the server", s.RegMR, s.LocalInv, s.RemoteInv)
	if s.Reconnects == 0 && s.RegMR != s.LocalInv+s.RemoteInv {
		return "", errors.New(text)
	}
	return text, nil
}

// cancel abandons a call that the server is running, lets the server write its
// result late, and checks that the buffer stays as it was.
func (t *trial) cancel(ctx context.Context, size int) (string, error) {
	callCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	late, release := context.WithCancel(ctx)
	defer release()
	t.hold <- func() {
		cancel()
		<-late.Done()
	}
	c := testprog.NewCall(testprog.Source, size)
	reconnects := t.client.Stats().Reconnects
	if err := c.Make(callCtx, t.client); !errors.Is(err, context.Canceled) {
		return "", cmp.Or(err, errors.New("the call succeeded although it was cancelled"))
	}
	untouched := bytes.Clone(c.Sinks[0])
	release()

	// Nothing tells this side when the late Write has come. It has had ample time
	// once these calls, which share its connection or replace it, are done.
	for range 20 {
		if err := testprog.NewCall(testprog.Source, size).Make(ctx, t.client); err != nil {
			return "", fmt.Errorf("a call after the cancelled one: %w", err)
		}
	}
	if !bytes.Equal(c.Sinks[0], untouched) {
		return "", errors.New("the server reached the buffer of a call that had returned")
	}
	if t.client.Stats().Reconnects > reconnects {
		return "the buffer was safe, and the connection was replaced", nil
	}
	return "the buffer was safe, and the connection carried on", nil
}
