package nfs_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io/fs"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/authority"
	"github.com/xprtrdma/xprtrdma/internal/testkit/krb5test"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
	"github.com/xprtrdma/xprtrdma/xprt/gss/krb5"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
)

func wantWorking(t *testing.T, fsys *nfs.FS) {
	t.Helper()
	data := nfstest.Noise(1<<20 + 3)
	must(t, fsys.WriteFile(t.Context(), "f", data, 0o600))
	if got, err := fsys.ReadFile(t.Context(), "f"); err != nil || !bytes.Equal(got, data) {
		t.Errorf("%d bytes: %v", len(got), err)
	}
}

func TestKerberos(t *testing.T) {
	s, realm := newServed(t), krb5test.New(t, "nfs/127.0.0.1", 18)
	acceptor, err := krb5.NewAcceptor(realm.Keytab)
	must(t, err)
	s.config.Kerberos, s.config.Security = acceptor, gss.Integrity
	s.config.UserOf = func(gss.Caller) (*nfsd.User, error) {
		return &nfsd.User{UID: uint32(os.Getuid()), GID: uint32(os.Getgid())}, nil
	}
	s.listen(t, "127.0.0.1", s.server(t))
	alice := nfs.Config{Kerberos: &krb5.Initiator{Cache: realm.Login(t, "alice", time.Hour)}}
	for _, version := range []string{"", "3", "4.1"} {
		for _, sec := range []string{"", "&sec=krb5i", "&sec=krb5p"} {
			wantWorking(t, s.mount(t, "", version+sec, alice))
		}
		for _, sec := range []string{"&sec=krb5", "&sec=sys"} {
			wantError(t, errOf(s.tryMount(t, "", version+sec, alice)), fs.ErrPermission)
		}
		wantError(t, errOf(s.tryMount(t, "", version, nfs.Config{Kerberos: &krb5.Initiator{Cache: t.TempDir() + "/none"}})), fs.ErrPermission, gss.ErrAuth)
	}
}

// A lapsing is a user whose tickets end when the test says so.
type lapsing struct {
	gss.Initiator
	lapses   atomic.Int32
	refusals atomic.Int32 // how many more contexts cannot be made
}

func (l *lapsing) lapse() { l.refusals.Store(1 << 30); l.lapses.Add(1) }
func (l *lapsing) kinit() { l.refusals.Store(0) }

func (l *lapsing) Initiate(ctx context.Context, target string) ([]byte, func(gss.Answer) (gss.Context, error), error) {
	if l.refusals.Add(-1) >= 0 {
		return nil, nil, errors.New("the ticket has ended")
	}
	token, finish, err := l.Initiator.Initiate(ctx, target)
	return token, func(answer gss.Answer) (gss.Context, error) {
		keys, err := finish(answer)
		return lapsingContext{keys, l, l.lapses.Load()}, err
	}, err
}

type lapsingContext struct {
	gss.Context
	user   *lapsing
	lapses int32
}

func (c lapsingContext) Expiry() time.Time {
	if c.user.lapses.Load() != c.lapses {
		return time.Time{}
	}
	return c.Context.Expiry()
}

// mountLapsing returns a mount whose tickets can end, and another of the same files.
func mountLapsing(t *testing.T) (user *lapsing, fsys, other *nfs.FS) {
	s, realm := newServed(t), krb5test.New(t, "nfs/127.0.0.1", 18)
	acceptor, err := krb5.NewAcceptor(realm.Keytab)
	must(t, err)
	s.config.Kerberos = acceptor
	s.config.UserOf = func(gss.Caller) (*nfsd.User, error) {
		return &nfsd.User{UID: uint32(os.Getuid()), GID: uint32(os.Getgid())}, nil
	}
	s.listen(t, "127.0.0.1", s.server(t))
	alice := &krb5.Initiator{Cache: realm.Login(t, "alice", time.Hour)}
	user = &lapsing{Initiator: alice}
	return user, s.mount(t, "", "4.1", nfs.Config{Kerberos: user}), s.mount(t, "", "4.1", nfs.Config{Kerberos: alice})
}

func TestUnlockWithoutATicket(t *testing.T) {
	user, fsys, _ := mountLapsing(t)
	f := create(t, fsys)
	must(t, f.Lock(nfs.Lock{}))
	user.lapse()
	wantError(t, f.Unlock(nfs.Lock{}), gss.ErrAuth)
	user.kinit()
	must(t, f.Unlock(nfs.Lock{}))
}

func TestCloseWithoutATicketFreesLocksLater(t *testing.T) {
	user, fsys, other := mountLapsing(t)
	f := create(t, fsys)
	must(t, f.Lock(nfs.Lock{}))
	user.lapse()
	wantError(t, f.Close(), gss.ErrAuth)
	failed := user.refusals.Load()
	_, _ = fsys.Stat(t.Context(), ".") // It fails with the attempt that a CLOSE would wait for.
	eventually(t, "another attempt fails", func() bool { return user.refusals.Load() < failed })
	user.kinit()
	g := open(t, other, os.O_RDWR)
	eventually(t, "the lock is free", func() bool {
		locked, err := g.TryLock(nfs.Lock{})
		must(t, err)
		return locked
	})
}

func TestTLSOnTCP(t *testing.T) {
	s, ca := newServed(t), authority.New(t)
	s.tls = &tls.Config{Certificates: ca.Issue("127.0.0.1")}
	s.listen(t, "127.0.0.1", s.server(t))
	trusting := nfs.Config{TLS: &tls.Config{RootCAs: ca.Pool}}
	for _, version := range []string{"3", "4.1"} {
		wantWorking(t, s.mount(t, "", version+"&xprtsec=tls", trusting))
		wantError(t, errOf(s.tryMount(t, "", version+"&xprtsec=none", trusting)), fs.ErrPermission)
		wantText(t, errOf(s.tryMount(t, "", version+"&xprtsec=tls", nfs.Config{})), "certificate")
	}
	wantError(t, errOf(startNFSD(t).tryMount(t, "", "", trusting)), xprt.ErrNoTLS)
}

func TestTLSOnRDMA(t *testing.T) {
	ca := authority.New(t)
	l, err := xprt.Listen(t.Context(), iwarp.New(&iwarp.Config{TLS: &tls.Config{Certificates: ca.Issue("127.0.0.1")}}), net.JoinHostPort("127.0.0.1", "0"))
	must(t, err)
	srv := &xprt.Server{Handler: newServed(t).server(t)}
	var serving sync.WaitGroup
	serving.Go(func() { _ = srv.Serve(l) }) // until Close
	defer serving.Wait()
	defer srv.Close()
	fsys, err := nfs.Mount(t.Context(), "nfs://"+l.Info().LocalAddr.String()+"/?vers=4.1&xprtsec=tls", &nfs.Config{TLS: &tls.Config{RootCAs: ca.Pool}})
	must(t, err)
	wantWorking(t, fsys)
	must(t, fsys.Close())

	r := start(t, "4.1", faults{})
	if wantText(t, errOf(r.tryMount(t, nfstest.Export, nfs.Config{TLS: new(tls.Config)})), "Provider has none"); r.Calls("NFS") != 0 {
		t.Error("a call went out in plain text")
	}
}
