package provider

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"reflect"
	"runtime"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/internal/loopback"
	"github.com/xprtrdma/xprtrdma/internal/packetio"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/ibv"
	"github.com/xprtrdma/xprtrdma/verbs/internal/dial"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/verbs/roce"
	"github.com/xprtrdma/xprtrdma/verbs/verbstest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestNew(t *testing.T) {
	for _, name := range Names() {
		if p, err := New(name, nil); err != nil || p.Name() != name {
			t.Errorf("New(%q) = %v, %v", name, p, err)
		}
	}
	if _, err := New("tcp\n", nil); err == nil || !strings.Contains(err.Error(), `"tcp\n": the providers are auto, roce`) {
		t.Errorf("an unknown name gives %v", err)
	}
}

// Each field of Config must reach every provider that has a field of that name.
func TestEverySettingIsPassedOn(t *testing.T) {
	cfg := Config{
		Source: netip.MustParseAddr("192.0.2.1"), NoPolling: true, CRC: true, NoWindows: true,
		TrafficClass: 104, MTU: 512, ACKTimeout: time.Second, SegmentSize: 1000, NoGSO: true,
	}
	for field, want := range reflect.ValueOf(cfg).Fields() {
		if field.Name == "TLS" { // It is copied; see TestTLSIsNeverDropped.
			continue
		}
		takers := 0
		for _, p := range []verbs.Provider{cfg.roce(), cfg.iwarp(), cfg.ibv()} {
			got := reflect.ValueOf(p).Elem().FieldByName("cfg").FieldByName(field.Name)
			if !got.IsValid() {
				continue
			}
			takers++
			if want.IsZero() || !got.Equal(want) {
				t.Errorf("%s has %s %v, want %v and not zero", p.Name(), field.Name, got, want)
			}
		}
		if takers == 0 {
			t.Errorf("no provider has %s", field.Name)
		}
	}
}

func TestZeroProvidersWork(t *testing.T) {
	providers := []verbs.Provider{new(iwarp.Provider)}
	if runtime.GOOS == "linux" {
		providers = append(providers, new(roce.Provider))
	}
	for _, p := range providers {
		l, err := p.Listen(t.Context(), loopback.Addr().String()+":0")
		if err != nil {
			t.Fatalf("%s: %v", p.Name(), err)
		}
		defer l.Close()
		qp, err := p.Resolve(t.Context(), l.Info().LocalAddr.String(), verbs.QPConfig{})
		if err != nil {
			t.Fatalf("%s: %v", p.Name(), err)
		}
		qp.Close()
	}
}

func TestAutoConforms(t *testing.T) {
	verbstest.TestProvider(t, func(*testing.T) verbstest.Network {
		return verbstest.Network{Client: Auto(), Server: Auto(), Addr: loopback.Addr().String() + ":0"}
	}, nil)
}

func TestAutoReaches(t *testing.T) {
	for _, tc := range []struct{ client, server, want string }{
		{"auto", "auto", "iwarp"},
		{"auto", "roce", "roce"},
		{"roce", "auto", "roce"},
	} {
		name, want := tc.server, tc.want
		t.Run(tc.client+"/"+name, func(t *testing.T) {
			if want == "roce" && runtime.GOOS != "linux" {
				t.Skip("roce needs Linux")
			}
			check := func(err error) {
				t.Helper()
				if err != nil {
					t.Fatal(err)
				}
			}
			server, err := New(name, nil)
			check(err)
			l, err := server.Listen(t.Context(), loopback.Addr().String()+":20049")
			check(err)
			defer l.Close()
			dialler, err := New(tc.client, nil)
			check(err)
			client, err := dialler.Resolve(t.Context(), l.Info().LocalAddr.String(), verbs.QPConfig{})
			check(err)
			defer client.Close()
			connected := make(chan error, 1)
			go func() { connected <- client.Connect(t.Context(), verbs.ConnParam{}) }()
			request, err := l.Accept(t.Context())
			check(err)
			accepted, err := request.Open(verbs.QPConfig{})
			check(err)
			defer accepted.Close()
			check(accepted.Connect(t.Context(), verbs.ConnParam{}))
			check(<-connected)

			var infos []verbs.Info
			if tc.client == "auto" {
				infos = append(infos, client.Info())
			}
			if name == "auto" {
				infos = append(infos, request.Info(), accepted.Info())
			}
			for _, info := range infos {
				if info.Provider.Name() != want || !strings.Contains(info.Note, "ibv: ") {
					t.Errorf("provider %s with the note %q, want %s and a reason", info.Provider.Name(), info.Note, want)
				}
			}
		})
	}
}

func TestAutoNamesAnUnusedCard(t *testing.T) {
	defer func(root fs.FS) { packetio.Root = root }(packetio.Root)
	packetio.Root = fstest.MapFS{"sys/class/infiniband/mlx5_0/node_guid": {}}
	bubble.Test(t, func(t *testing.T) {
		deaf := &fake{delay: time.Hour, lateErr: &packetio.Card{Name: "mlx5_0"}}
		_, err := (&auto{&fake{err: errors.ErrUnsupported}, &fake{err: verbs.ErrRefused}, deaf, oneAddress}).Resolve(t.Context(), "x:1", verbs.QPConfig{})
		for _, want := range []string{"roce: this host's card mlx5_0 takes UDP port 4791", "so mlx5_0 goes unused", "go build -tags ibv"} {
			if !strings.Contains(fmt.Sprint(err), want) {
				t.Errorf("want %q in: %v", want, err)
			}
		}
	})
}

// A fake answers Resolve and Probe with err, after a delay.
type fake struct {
	verbs.Provider
	name    string
	delay   time.Duration
	err     error
	lateErr error // if set, it is the error once the context has ended
}

func (f *fake) Name() string { return f.name }

func (f *fake) Probe(ctx context.Context, _ string) error {
	select {
	case <-time.After(f.delay):
		return f.err
	case <-ctx.Done():
		return cmp.Or(f.lateErr, ctx.Err())
	}
}

func (f *fake) Resolve(ctx context.Context, addr string, _ verbs.QPConfig) (verbs.QP, error) {
	if err := f.Probe(ctx, addr); err != nil {
		return nil, err
	}
	return fakeQP{from: f}, nil
}

type fakeQP struct {
	verbs.QP
	from *fake
}

func (q fakeQP) Info() verbs.Info { return verbs.Info{Provider: q.from} }

func TestAutoChooses(t *testing.T) {
	var (
		none    = fake{err: ibv.ErrNoDevice}
		refused = fake{err: verbs.ErrRefused}
		silent  = fake{delay: time.Hour}
	)
	for name, tc := range map[string]struct {
		ibv, iwarp, roce fake
		want             string
		is               error
		took             time.Duration
	}{
		"Device":      {want: "ibv ()"},
		"DeviceFails": {ibv: fake{err: errors.New("memlock")}, want: "memlock"},
		"IWARP":       {ibv: none, want: "iwarp (ibv: no RDMA device)"},
		"SlowIWARP":   {none, fake{delay: time.Second}, silent, "iwarp (ibv: no RDMA device)", nil, time.Second},
		"SlowNoRoCE":  {none, fake{delay: 5 * time.Second}, refused, "iwarp (ibv: no RDMA device)", nil, 5 * time.Second},
		"Refused":     {none, refused, fake{}, "roce (iwarp: connection refused; ibv: no RDMA device)", nil, 0},
		"Filtered":    {none, silent, fake{}, "roce (iwarp: TCP was slower to answer than RoCE; ibv: no RDMA device)", nil, dial.HeadStart},
		"Nothing": {none, refused, silent,
			"iwarp: connection refused; roce: no answer from UDP port 4791 in 3s; ibv: no RDMA device", verbs.ErrRefused, probeTime},
		"Deadline": {none, silent, silent,
			"iwarp: context deadline exceeded; roce: no answer from UDP port 4791 in 3s; ibv: no RDMA device", context.DeadlineExceeded, time.Minute},
		"NoSuchHost": {none, fake{err: &net.DNSError{Name: "x", Err: "no such host"}}, refused, "lookup x: no such host", nil, 0},
	} {
		t.Run(name, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				tc.ibv.name, tc.iwarp.name, tc.roce.name = "ibv", "iwarp", "roce"
				ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
				defer cancel()
				start := time.Now()
				qp, err := (&auto{&tc.ibv, &tc.iwarp, &tc.roce, oneAddress}).Resolve(ctx, "x:1", verbs.QPConfig{})
				got := fmt.Sprint(err)
				if err == nil {
					got = fmt.Sprintf("%s (%s)", qp.Info().Provider.Name(), qp.Info().Note)
				}
				if got != tc.want || time.Since(start) != tc.took || tc.is != nil && !errors.Is(err, tc.is) {
					t.Errorf("got %q after %v, want %q after %v", got, time.Since(start), tc.want, tc.took)
				}
			})
		})
	}
}

func oneAddress(context.Context, string) ([]netip.Addr, error) {
	return []netip.Addr{netip.MustParseAddr("192.0.2.1")}, nil
}

// A picky provider answers at one address, and is silent at the others.
type picky struct {
	fake
	addr string
}

func (p *picky) Resolve(ctx context.Context, addr string, cfg verbs.QPConfig) (verbs.QP, error) {
	if addr != p.addr {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	return p.fake.Resolve(ctx, addr, cfg)
}

func TestAutoTriesEveryAddressBeforeRoCE(t *testing.T) {
	hosts := []netip.Addr{netip.MustParseAddr("2001:db8::1"), netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")}
	lookup := func(context.Context, string) ([]netip.Addr, error) { return hosts, nil }
	for _, host := range hosts {
		bubble.Test(t, func(t *testing.T) {
			tcp := &picky{fake{name: "iwarp", delay: 10 * time.Millisecond}, netip.AddrPortFrom(host, 1).String()}
			qp, err := (&auto{&fake{err: ibv.ErrNoDevice}, tcp, &fake{name: "roce"}, lookup}).Resolve(t.Context(), "x:1", verbs.QPConfig{})
			if err != nil || qp.Info().Provider.Name() != "iwarp" {
				t.Errorf("with iwarp at %v, got %+v and %v", host, qp, err)
			}
		})
	}
}

func TestAutoSaysWhetherItListensByRoCE(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("roce needs Linux")
	}
	free, taken := loopback.Addr().String(), loopback.Addr().String()
	other, err := net.ListenPacket("udp", taken+":4791")
	if err != nil {
		t.Fatal(err)
	}
	defer other.Close()
	for host, want := range map[string]string{free: "listening by roce too", taken: "already in use by another RoCE program"} {
		l, err := Auto().Listen(t.Context(), host+":0")
		if err != nil {
			t.Fatal(err)
		}
		if info := l.Info(); !strings.Contains(info.Note, want) || info.Provider.Name() != "iwarp" {
			t.Errorf("%s with the note %q, want iwarp and %q", info.Provider.Name(), info.Note, want)
		}
		l.Close()
	}
}

func TestTLSIsNeverDropped(t *testing.T) {
	for _, name := range Names() {
		p, err := New(name, &Config{TLS: new(tls.Config)})
		if err == nil {
			_, err = p.Listen(t.Context(), "127.0.0.1:0")
		}
		if !errors.Is(err, errors.ErrUnsupported) && !strings.Contains(fmt.Sprint(err), "iwarp: a listener with TLS needs a certificate") {
			t.Errorf("%s gives %v", name, err)
		}
	}
}
