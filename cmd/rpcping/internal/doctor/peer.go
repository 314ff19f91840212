package doctor

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/packetio"
	"github.com/xprtrdma/xprtrdma/internal/reserved"
	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
	"github.com/xprtrdma/xprtrdma/xprt/rpcbind"
)

// An attempt is a dial with one provider.
type attempt struct {
	provider string
	client   *xprt.Client
	info     xprt.ConnInfo
	err      error
}

// examinePeer returns an error if the peer is of no use as things stand.
func (d *doctor) examinePeer(ctx context.Context, addr string, haveDevice bool) error {
	d.ProviderConfig.TLS = d.ClientTLSFor(addr)
	attempts := d.dialAll(ctx, addr, haveDevice)
	var chosen *attempt
	for _, a := range attempts {
		if a.err == nil && chosen == nil {
			chosen = a
		}
		if a.err == nil {
			defer a.client.Close()
		}
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	var reasons []string
	for _, a := range attempts {
		f := finding{Check: a.provider, Verdict: neutral}
		if a.err == nil {
			f.Verdict, f.Text = good, describeConnection(a.info.Verbs)
		} else {
			f.Text = strings.TrimPrefix(cli.DialReason(a.err), a.provider+": ")
			reasons = append(reasons, a.provider+": "+f.Text)
		}
		if chosen == nil {
			f.Verdict, f.Cure = bad, cureForDial(a, addr)
		}
		d.add(f)
	}
	if chosen == nil {
		return fmt.Errorf("cannot connect to %s: %s", addr, strings.Join(reasons, "; "))
	}

	p := &peer{doctor: d, client: cli.Meter(chosen.client), info: chosen.info}
	before, start := load.Mallocs(), time.Now()
	err := p.examine(ctx)
	p.client.Result.Elapsed, p.client.Result.Mallocs = time.Since(start), load.Mallocs()-before
	_ = chosen.client.Close() // the calls have ended, so nothing is left to fail
	d.report = cli.NewReport(chosen.provider, p.client.Result, chosen.client.Stats())
	if err != nil {
		return fmt.Errorf("%s: %w", addr, err)
	}
	return nil
}

// dialAll tries the providers side by side, and lists them as auto prefers them.
func (d *doctor) dialAll(ctx context.Context, addr string, haveDevice bool) (attempts []*attempt) {
	names := []string{d.ProviderName}
	if d.ProviderName == "auto" {
		names = []string{"ibv", "iwarp", "roce"}
		if d.ClientTLS != nil {
			names = []string{"iwarp"}
		} else if !haveDevice {
			names = names[1:]
		}
	}
	defer d.Stderr.ShowProgress(func() string { return "trying " + strings.Join(names, ", ") })()
	var wg sync.WaitGroup
	for _, name := range names {
		a := &attempt{provider: name}
		attempts = append(attempts, a)
		wg.Go(func() {
			var p verbs.Provider
			if p, a.err = provider.New(name, &d.ProviderConfig); a.err != nil {
				return
			}
			cfg := d.ClientConfig()
			cfg.Reconnects = xprt.ReconnectNever
			a.client, a.info, a.err = cli.Connect(ctx, p, addr, cfg)
		})
	}
	wg.Wait()
	return attempts
}

func describeConnection(info verbs.Info) string {
	s := fmt.Sprintf("connects from %v to %v", info.LocalAddr.Addr(), info.RemoteAddr)
	if info.MTU > 0 {
		s += fmt.Sprintf(", MTU %d", info.MTU)
	}
	if info.Provider.Name() == "ibv" {
		s += ", registration " + info.Registration
	}
	if info.Note != "" {
		s += " (" + info.Note + ")"
	}
	return s
}

func cureForDial(a *attempt, addr string) string {
	_, port, _ := net.SplitHostPort(addr)
	_, unknown := errors.AsType[*net.DNSError](a.err)
	_, card := errors.AsType[*packetio.Card](a.err)
	switch {
	case card:
		return "" // the error has it
	case errors.Is(a.err, errors.ErrUnsupported):
		return "use another provider, or a build that has this one"
	case errors.As(a.err, new(*tls.CertificateVerificationError)):
		return "dial a name that the server's certificate has, and give its authority with --tls-ca"
	case a.provider == "shm":
		return "check that the server runs on this host, with --provider shm"
	case unknown:
		return "check the name, or give an IP address"
	case errors.Is(a.err, verbs.ErrMTU):
		return "give both hosts, and every link between them, the same MTU (ip link set DEV mtu BYTES), or lower roce's with --mtu"
	case errors.Is(a.err, verbs.ErrRejected):
		return "the server turned this client down: see its log, its allow-list and its limit on connections"
	case errors.Is(a.err, verbs.ErrRefused):
		needs := map[string]string{"iwarp": "an iWARP", "roce": "a RoCE", "ibv": "an RDMA"}[a.provider]
		return fmt.Sprintf("check the port; Linux's server needs %s device (rdma link), and then: echo rdma %s >/proc/fs/nfsd/portlist", needs, port)
	case a.provider == "roce":
		return "check the address, the route, that UDP 4791 is free here and passes both ways, and that the server has a RoCE device"
	case a.provider == "iwarp":
		return "check the address, the route, that TCP " + port + " passes, and that it is the server's RDMA port"
	}
	return "check that the address is on a device's network (rdma link), and that rping reaches it"
}

// A peer is a server that has been reached.
type peer struct {
	*doctor
	client *cli.MeteredClient
	info   xprt.ConnInfo

	nfs3, nfs40, testProgram bool
}

func (p *peer) rpc(program, version uint32) *oncrpc.Client {
	return oncrpc.NewClient(p.client, program, version, &oncrpc.Config{Cred: nfs.ProcessCred(), Timeout: p.Timeout})
}

// answered reports whether a call got a reply, if only a refusal.
func answered(err error) bool {
	_, version := errors.AsType[oncrpc.VersionError](err)
	_, auth := errors.AsType[oncrpc.AuthError](err)
	return err == nil || version || auth || errors.Is(err, oncrpc.ErrProgUnavail) || errors.Is(err, oncrpc.ErrProcUnavail) ||
		errors.Is(err, oncrpc.ErrGarbageArgs) || errors.Is(err, oncrpc.ErrSystem)
}

func (p *peer) examine(ctx context.Context) error {
	start := time.Now()
	err := p.rpc(cli.NFSProgram, 3).Call(ctx, 0, nil, nil)
	if !answered(err) {
		return p.fail(ctx, "NULL call", err, "the port takes RDMA connections but does not answer RPC: check the port, and that the server has threads running")
	}
	p.add(finding{Check: "NULL call", Verdict: good, Text: "answered in " + units.Duration(time.Since(start))})
	if conns := p.client.Conns(); len(conns) > 0 {
		p.info = conns[0] // now with the grant
	}
	p.checkTerms()
	p.checkPrograms(ctx, err == nil)
	if p.nfs3 {
		p.checkMount(ctx)
	}
	if err := p.checkPackets(ctx); err != nil {
		return err
	}
	p.checkInvalidation()
	if conns := p.client.Conns(); len(conns) > 0 {
		p.add(checkLoss(conns[0].Verbs))
	}
	return ctx.Err()
}

func (p *peer) fail(ctx context.Context, check string, err error, cure string) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	err = p.Explain(err)
	p.add(finding{check, bad, err.Error(), cure})
	return fmt.Errorf("%s: %w", check, err)
}

func (p *peer) checkTerms() {
	const fewCredits = 8
	f := finding{Check: "thresholds", Verdict: good, Text: fmt.Sprintf("%d bytes inline to it, %d from it", p.info.InlineSend, p.info.InlineRecv)}
	if _, stated := rpcrdma.ParsePrivateData(p.info.Verbs.Peer.PrivateData); !stated {
		f.Text += ", the default for a server that states none"
	} else if min(p.info.InlineSend, p.info.InlineRecv) < 4096 && p.InlineSize == 0 {
		f.Verdict, f.Cure = doubt, "raise the server's inline size to 4096, so that fewer calls need chunks"
	}
	p.add(f)
	f = finding{Check: "credits", Verdict: good, Text: units.Plural(p.info.Credits, "call") + " in flight on a connection"}
	if p.info.Credits < fewCredits && p.Credits == 0 {
		f.Verdict, f.Cure = doubt, "raise the server's credits (Linux: sysctl sunrpc.svc_rdma.max_requests), or use more connections"
	}
	p.add(f)
}

func (p *peer) checkInvalidation() {
	f := finding{Check: "invalidation", Verdict: neutral}
	switch stats := p.client.Stats(); {
	case stats.RemoteInv > 0:
		f.Verdict, f.Text = good, "remote: the server's reply retires a call's key"
	case stats.RegMR == 0:
		f.Text = "not tested: no call had a chunk"
	case !p.info.RemoteInvalidation:
		f.Text = "local: this side's registration mode cannot offer remote invalidation"
	default:
		f.Text = "local: the server does not take up remote invalidation"
	}
	p.add(f)
}

// checkLoss reads the counters of a connection that has carried the other checks.
func checkLoss(info verbs.Info) finding {
	f := finding{Check: "loss", Verdict: good}
	f.Text = fmt.Sprintf("%s sent again, %d out of order", units.Plural(info.Retransmits, "packet"), info.OutOfOrder)
	if info.RoundTrip > 0 {
		f.Text += ", round trip " + units.Duration(info.RoundTrip)
	}
	if info.PortErrors+info.PortCongestion > 0 {
		f.Text += fmt.Sprintf("; the device's port counted %d errors and %d marks of congestion", info.PortErrors, info.PortCongestion)
	}
	if info.Retransmits+info.OutOfOrder+info.PortErrors > 0 {
		f.Verdict, f.Text = doubt, fmt.Sprintf("the path to %v loses or delays packets: %s", info.RemoteAddr.Addr(), f.Text)
		f.Cure = "look for errors and drops on each link of the way (ip -s link, ethtool -S DEV), and measure with 'rpcping bench'"
	}
	return f
}

func (p *peer) checkMount(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, p.Timeout)
	defer cancel()
	f := finding{Check: "MOUNT", Verdict: doubt}
	port, exports, err := p.listExports(ctx)
	switch {
	case !answered(err) || err != nil && port == 0:
		f.Text, f.Cure = p.Explain(err).Error(), "NFS version 3 needs MOUNT over TCP: start rpcbind and mountd, let their ports pass, or give --mount-port"
	case err != nil:
		f.Verdict, f.Text = neutral, fmt.Sprintf("TCP port %d lists no exports: %v", port, p.Explain(err))
	case len(exports) == 0:
		f.Text, f.Cure = "nothing is exported", "add a line to the server's /etc/exports, and run exportfs -r"
	default:
		const shown = 8
		f.Verdict, f.Text = good, fmt.Sprintf("TCP port %d exports %s", port, strings.Join(exports[:min(len(exports), shown)], ", "))
		if len(exports) > shown {
			f.Text += fmt.Sprintf(" and %d more", len(exports)-shown)
		}
	}
	p.add(f)
}

// listExports also returns MOUNT's port, or 0 if it was not found.
func (p *peer) listExports(ctx context.Context) (port uint16, exports []string, err error) {
	host, source := p.info.Verbs.RemoteAddr.Addr().String(), p.ProviderConfig.Source
	if port = p.mountPort; port == 0 {
		dial := func(ctx context.Context, addr string) (net.Conn, error) { return reserved.DialAny(ctx, source, addr) }
		if port, err = (&rpcbind.Client{Addr: host, Dial: dial}).Lookup(ctx, "tcp", cli.MountProgram, 3); err != nil {
			return 0, nil, fmt.Errorf("%w: %w", nfs.ErrNoMountPort, err)
		}
	}
	exports, err = nfs.Exports(ctx, (&address.Remote{Host: host, Path: "/"}).String(), &nfs.Config{MountPort: port, Source: source})
	return port, exports, cli.WithoutPath(err)
}

func (p *peer) checkPrograms(ctx context.Context, version3 bool) {
	var length uint32
	p.testProgram = p.rpc(testprog.Program, testprog.Version).Call(ctx, testprog.Sink, []byte{1}, &length) == nil && length == 1
	if p.testProgram {
		p.add(finding{Check: "programs", Verdict: good, Text: "the test program: 'rpcping bench' can load it"})
		return
	}
	var versions []string
	p.nfs3 = version3
	if version3 {
		versions = append(versions, "3")
	}
	for minor := range uint32(3) {
		var status uint32
		if err := p.rpc(cli.NFSProgram, 4).Do(ctx, compound(minor, &status)); err == nil && status != minorVersionMismatch {
			versions, p.nfs40 = append(versions, fmt.Sprintf("4.%d", minor)), p.nfs40 || minor == 0
		}
	}
	if len(versions) == 0 {
		p.add(finding{Check: "NFS versions", Verdict: neutral, Text: "none: it serves some other program"})
		return
	}
	p.add(finding{Check: "NFS versions", Verdict: good, Text: strings.Join(versions, ", ")})
}
