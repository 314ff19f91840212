package nfsd_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/krb5test"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
	"github.com/xprtrdma/xprtrdma/xprt/gss/krb5"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
)

func TestKerberos(t *testing.T) {
	realm := krb5test.New(t, "nfs/server", 18)
	acceptor, err := krb5.NewAcceptor(realm.Keytab)
	must(t, err)
	path := memoryDir(t)
	must(t, os.Chmod(path, 0o777))
	uid := uint32(os.Getuid())
	if uid == 0 {
		uid = 1234
	}
	s := newSite(t, newServer(t, openDir(t, path, memoryDir(t)), &nfsd.Config{
		Kerberos: acceptor,
		Security: gss.Integrity,
		UserOf: func(caller gss.Caller) (*nfsd.User, error) {
			if caller.Local == "carol" {
				return nil, errors.New("the directory is down")
			}
			if caller.Local == "dave" && caller.Service == gss.Privacy {
				return &nfsd.User{UID: uid, GID: uid}, nil
			}
			return map[string]*nfsd.User{"alice": {UID: uid, GID: uid}, "root": {}}[caller.Local], nil
		},
	}))
	transport, err := xprt.Dial(t.Context(), s.provider, rdmaAddr, nil)
	must(t, err)
	defer transport.Close()

	for _, version := range []string{"4.1"} {
		// read writes a secret if it is alice, and reads it. Service 0 is AUTH_SYS, as alice.
		read := func(user string, service gss.Service) error {
			cfg := &nfs.Config{Conn: transport, Cred: nfs.ProcessCred()}
			cfg.Cred.UID = uid
			if service != 0 {
				client := gss.NewClient(transport, gss.Config{Initiator: &krb5.Initiator{Cache: realm.Login(t, user, time.Hour)}, Target: "nfs@server", Service: service})
				defer client.Close()
				cfg.Conn = client
			}
			_, port, _ := strings.Cut(s.tcpAddr, ":")
			fsys, err := nfs.Mount(t.Context(), fmt.Sprintf("nfs://%s/?vers=%s&mountport=%s", rdmaAddr, version, port), cfg)
			if err != nil {
				return err
			}
			defer fsys.Close()
			secret := binary.BigEndian.AppendUint32(make([]byte, 100_000), uint32(service))
			if user == "alice" {
				if err := fsys.WriteFile(t.Context(), version, secret, 0o600); err != nil {
					return err
				}
			}
			got, err := fsys.ReadFile(t.Context(), version)
			if err == nil && user == "alice" && string(got) != string(secret) {
				t.Error("the file has other bytes")
			}
			return err
		}
		must(t, read("alice", gss.Integrity))
		must(t, read("alice", gss.Privacy))
		must(t, read("dave", gss.Privacy))
		for user, service := range map[string]gss.Service{"alice": gss.None, "dave": gss.Integrity, "": 0, "bob": gss.Privacy, "root": gss.Privacy, "alice@OTHER.TEST": gss.Privacy, "carol": gss.Privacy} {
			if err := read(user, service); !errors.Is(err, fs.ErrPermission) {
				t.Errorf("version %s, %q with %v: got %v, want a refusal", version, user, service, err)
			}
		}
	}
}
