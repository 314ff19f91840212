package nfs3_test

import (
	"context"
	"errors"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/internal/nfs3"
	"github.com/xprtrdma/xprtrdma/internal/nfs3/nfs3test"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

func TestMount(t *testing.T) {
	s, c := start(t, nfs3test.Faults{})
	for dir, below := range map[string][]string{"/export": nil, "/export//": nil, "/export/sub/./sub": {"sub", "sub"}} {
		m := nfs3.Mounter{Server: localhost, RpcbindPort: s.MountPort}
		mount, err := m.Mount(t.Context(), dir)
		if err != nil || mount.Path != "/export" || !slices.Equal(mount.Below, below) || m.Port != s.MountPort {
			t.Fatalf("%s: %+v, %v", dir, mount, err)
		}
		if h, err := mount.Dir(t.Context(), c); err != nil || !slices.Equal(h, root) {
			t.Errorf("%s: handle %q, %v", dir, h, err)
		}
		if err := m.Unmount(t.Context(), mount); err != nil || s.Mounts() != 0 {
			t.Errorf("%s: %d mounts are left: %v", dir, s.Mounts(), err)
		}
	}
}

func TestMountRefused(t *testing.T) {
	s, _ := start(t, nfs3test.Faults{})
	for dir, want := range map[string]string{"/exports": "the server exports /export, ", "/private\x1b[2J/a": "not to this address"} {
		_, err := (&nfs3.Mounter{Server: localhost, Port: s.MountPort}).Mount(t.Context(), dir)
		if !errors.Is(err, nfs3.ErrAccess) || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: %v", dir, err)
		}
	}
}

func TestMountFlavors(t *testing.T) {
	const kerberos = 390003
	for _, tc := range []struct {
		flavors []uint32
		sys, ok bool
	}{
		{nil, true, true},
		{[]uint32{kerberos, rpcmsg.AuthSys}, true, true},
		{[]uint32{rpcmsg.AuthNone}, false, true},
		{[]uint32{kerberos}, false, false},
	} {
		s, _ := start(t, nfs3test.Faults{Flavors: tc.flavors})
		mount, err := (&nfs3.Mounter{Server: localhost, Port: s.MountPort, Cred: new(oncrpc.AuthSys)}).Mount(t.Context(), "/export")
		if (err == nil) != tc.ok || err == nil && (mount.Cred != nil) != tc.sys {
			t.Errorf("flavors %v: %+v, %v", tc.flavors, mount, err)
		}
	}
}

func TestMountOfASilentServerIsCancelled(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	failed := make(chan error, 1)
	go func() {
		_, err := (&nfs3.Mounter{Server: localhost, RpcbindPort: l.Addr().(*net.TCPAddr).AddrPort().Port()}).Mount(ctx, "/export")
		failed <- err
	}()
	conn, err := l.Accept()
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if _, err := conn.Read(make([]byte, 1)); err != nil {
		t.Fatal(err)
	}
	cancel()
	if err := <-failed; !errors.Is(err, context.Canceled) || !errors.Is(err, nfs3.ErrNoMountPort) {
		t.Error(err)
	}
}
