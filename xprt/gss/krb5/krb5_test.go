package krb5

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/oiweiwei/gokrb5.fork/v9/iana/errorcode"
	"github.com/oiweiwei/gokrb5.fork/v9/keytab"
	"github.com/oiweiwei/gokrb5.fork/v9/messages"
	"github.com/oiweiwei/gokrb5.fork/v9/types"

	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/internal/testkit/krb5test"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
)

const server, target = "nfs/filer.example.test", "nfs@Filer.Example.Test."

func write(t testing.TB, path, text string) string {
	t.Helper()
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)); err != nil {
		t.Fatal(err)
	}
	return path
}

func wantError(t *testing.T, err error, words ...string) {
	t.Helper()
	for _, word := range words {
		if err == nil || !strings.Contains(err.Error(), word) {
			t.Errorf("got the error %v, want one with %q", err, word)
		}
	}
}

// meet makes a context. The client's error comes first.
func meet(t *testing.T, i *Initiator, a *Acceptor, pause time.Duration) (caller gss.Caller, clientErr, serverErr error) {
	t.Helper()
	token, finish, err := i.Initiate(t.Context(), target)
	if err != nil {
		return caller, err, nil
	}
	time.Sleep(pause)
	answer, theirs, caller, serverErr := a.Accept(token)
	ours, clientErr := finish(answer)
	if clientErr == nil && serverErr == nil {
		if err := theirs.VerifyMIC(ours.AppendMIC(nil, token), token); err != nil {
			t.Errorf("the two ends have different keys: %v", err)
		}
	}
	return caller, clientErr, serverErr
}

func TestCallersName(t *testing.T) {
	eachEnctype(t, func(t *testing.T, e enctype) {
		r := krb5test.New(t, server, e.id)
		for client, want := range map[string]gss.Caller{
			"alice":            {Principal: "alice@EXAMPLE.TEST", Local: "alice"},
			"alice/admin":      {Principal: "alice/admin@EXAMPLE.TEST"},
			"root@OTHER.TEST":  {Principal: "root@OTHER.TEST"},
			"a@b@EXAMPLE.TEST": {Principal: `a\@b@EXAMPLE.TEST`},
		} {
			got, clientErr, serverErr := meet(t, &Initiator{Cache: "FILE:" + r.Login(t, client, time.Hour)}, must(NewAcceptor(r.Keytab)), 0)
			if got != want || clientErr != nil || serverErr != nil {
				t.Errorf("%s is %+v (%v, %v), want %+v", client, got, clientErr, serverErr, want)
			}
		}
	})
	if got := (principal{[]string{"a/b\n\x1b"}, "R"}).String(); got != `a\/b\n\x1b@R` {
		t.Errorf("an odd name is shown as %q", got)
	}
}

func TestErrorsNameCauseAndCure(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		rekeyed, elsewhere := krb5test.New(t, server, 18), krb5test.New(t, "nfs/other", 18)
		r, dir := krb5test.New(t, server, 18), t.TempDir()
		stored := string(must(os.ReadFile(r.Keytab)))
		cutKeytab := write(t, filepath.Join(dir, "cut"), stored[:len(stored)-3])
		for _, c := range []struct {
			initiator      *Initiator
			life, pause    time.Duration
			keytab         string
			client, server []string
		}{
			{initiator: &Initiator{Cache: filepath.Join(dir, "none")}, client: []string{"no ticket", "kinit"}},
			{initiator: &Initiator{Cache: "KCM:"}, client: []string{"KCM", "KRB5CCNAME=FILE:"}},
			{initiator: &Initiator{Cache: "KEYRING:persistent:0"}, client: []string{"KEYRING", "KRB5CCNAME=FILE:"}},
			{initiator: &Initiator{Cache: r.Keytab}, client: []string{"no ticket cache", "kinit"}},
			{initiator: &Initiator{Cache: r.Login(t, "old", -time.Second)}, client: []string{"old@EXAMPLE.TEST", "expired", "kinit"}},
			{initiator: &Initiator{Cache: r.Login(t, "bob", time.Hour), Principal: "alice"}, client: []string{"tickets of bob", "kinit alice"}},
			{initiator: &Initiator{Keytab: cutKeytab}, client: []string{"damaged", "ktadd"}},
			{initiator: &Initiator{Keytab: r.Keytab, Principal: "alice"}, client: []string{"no AES key for alice", "klist"}},
			{initiator: &Initiator{Keytab: r.Keytab}, client: []string{"no KDC is known", "[realms]"}},
			{initiator: &Initiator{ConfigFile: filepath.Join(dir, "absent.conf")}, client: []string{"absent.conf"}},
			{life: time.Hour, pause: 6 * time.Minute, client: []string{"clock skew", "NTP"}, server: []string{"alice", "6m0s"}},
			{life: time.Hour, keytab: rekeyed.Keytab, client: []string{"keytab is out of date"}, server: []string{"out of date", "version 1"}},
			{life: time.Hour, keytab: elsewhere.Keytab, client: []string{"no key for that name"}, server: []string{"no key for " + server}},
		} {
			if c.initiator == nil {
				c.initiator = &Initiator{Cache: r.Login(t, "alice", c.life)}
			}
			if c.keytab == "" {
				c.keytab = r.Keytab
			}
			_, clientErr, serverErr := meet(t, c.initiator, must(NewAcceptor(c.keytab)), c.pause)
			wantError(t, clientErr, c.client...)
			wantError(t, serverErr, c.server...)
			text := fmt.Sprintf("%v %v %+v", clientErr, serverErr, c.initiator)
			for _, secret := range r.Secrets {
				if strings.Contains(text, string(secret[:8])) || strings.Contains(text, hex.EncodeToString(secret[:8])) {
					t.Errorf("a secret is in %q", text)
				}
			}
		}
	})
}

func TestTicketIsHonouredThroughTheClockSkew(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		r := krb5test.New(t, server, 18)
		held, a := must(loadCache(r.Login(t, "alice", time.Hour))).tickets[0], must(NewAcceptor(r.Keytab))
		time.Sleep(time.Hour + 4*time.Minute)
		token, _, _ := request(held)
		if _, c, _, err := a.Accept(token); err != nil || time.Until(c.Expiry()) != time.Minute {
			t.Errorf("within the skew the ticket gives %v, or a context that does not last a minute", err)
		}
		time.Sleep(time.Minute)
		token, authenticator, _ := request(held)
		answer, _, _, err := a.Accept(token)
		wantError(t, err, "alice", "expired")
		_, err = finish(held, authenticator, answer)
		wantError(t, err, "expired", "kinit")
	})
}

func TestInitiatorKeepsToItsPrincipal(t *testing.T) {
	r := krb5test.New(t, server, 18)
	i, a := &Initiator{Cache: r.Login(t, "alice", time.Hour)}, must(NewAcceptor(r.Keytab))
	if _, err, _ := meet(t, i, a, 0); err != nil {
		t.Fatal(err)
	}
	write(t, i.Cache, string(must(os.ReadFile(r.Login(t, "root", time.Hour)))))
	_, err, _ := meet(t, i, a, 0)
	wantError(t, err, "tickets of root", "kinit alice@EXAMPLE.TEST")
}

func TestServerMustProveItself(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		r := krb5test.New(t, server, 18)
		i, a := &Initiator{Cache: r.Login(t, "alice", time.Hour)}, must(NewAcceptor(r.Keytab))
		token, _, _ := i.Initiate(t.Context(), target)
		old, first, _, _ := a.Accept(token)
		time.Sleep(time.Microsecond)
		_, finish, _ := i.Initiate(t.Context(), target)
		for _, answer := range []gss.Answer{{}, {Token: token}, old} {
			_, err := finish(answer)
			wantError(t, err, "has not proved")
		}
		_, replayed, _, _ := a.Accept(token)
		if bytes.Equal(first.(*secContext).out.mac(first.(*secContext).out.workers.Get().(*worker), nil),
			replayed.(*secContext).out.mac(replayed.(*secContext).out.workers.Get().(*worker), nil)) {
			t.Error("a replayed token brings back the old key")
		}
	})
}

func TestOnlyAES(t *testing.T) {
	table := keytab.New()
	for _, weak := range []int32{16, 23} { // triple DES and RC4
		if err := table.AddEntry(server, krb5test.Name, "password", time.Now(), 1, weak); err != nil {
			t.Fatal(err)
		}
	}
	dir := t.TempDir()
	t.Setenv("KRB5_CONFIG", write(t, filepath.Join(dir, "conf"), "[libdefaults]\nallow_weak_crypto = true\npermitted_enctypes = rc4-hmac des-cbc-crc, aes -aes128-sha1"))
	_, err := NewAcceptor(write(t, filepath.Join(dir, "keytab"), string(must(table.Marshal()))))
	wantError(t, err, "no AES key")
	if got := must(loadProfile("")).permitted(); !slices.Equal(got, []int32{18, 20, 19}) {
		t.Errorf("the enctypes are %v", got)
	}
}

func TestKeytabsNewestKeyAndMachineAccount(t *testing.T) {
	table := keytab.New()
	for i, name := range []string{"host/a", "A$", "A$", "A$"} {
		if err := table.AddEntry(name, krb5test.Name, fmt.Sprint(i), time.Now(), []uint8{9, 1, 3, 2}[i], 17); err != nil {
			t.Fatal(err)
		}
	}
	c := must(credentialsIn(write(t, filepath.Join(t.TempDir(), "keytab"), string(must(table.Marshal()))), ""))
	if c.client.String() != "A$@EXAMPLE.TEST" || len(c.keys) != 1 || !bytes.Equal(c.keys[0].KeyValue, table.Entries[2].Key.KeyValue) {
		t.Errorf("it takes %d keys of %v, or not the newest", len(c.keys), c.client)
	}
}

func TestConfigAsDistributionsShipIt(t *testing.T) {
	r, dir := krb5test.New(t, server, 18), t.TempDir()
	write(t, filepath.Join(dir, "d", "realm"), "[realms]\nA.TEST = {\n kdc = [::1]\n}\n")
	write(t, filepath.Join(dir, "d", "old.conf~"), "[libdefaults]\nclockskew = 1\n")
	write(t, filepath.Join(dir, "caches", "primary"), "tktA\n")
	write(t, filepath.Join(dir, "caches", "tktA"), string(must(os.ReadFile(r.Login(t, "alice", time.Hour)))))
	file := write(t, filepath.Join(dir, "krb5.conf"), strings.ReplaceAll("\ufeff"+`# A comment
includedir `+filepath.Join(dir, "d")+`
[libdefaults]
	dns_canonicalize_hostname = fallback
	dns_lookup_kdc = No # not here
	clockskew = 600
	default_ccache_name = DIR:`+filepath.Join(dir, "caches")+`
[realms]
	A.TEST = {
		auth_to_local_names = {
			x = y
		}
		auth_to_local = RULE:[1:$1@$0](.*@A\.TEST)s/@.{0,}//
		kdc = tcp/kdc.a.test:750
	}*
	B.TEST =
	{
		kdc = kdc.b.test ; the old one
	}
[domain_realm]
	.a.test = A.TEST
	b.test = B.TEST
`, "\n", "\r\n"))
	p := must(loadProfile(file))
	var kdcs []string
	for _, realm := range newKDC(t.Context(), p, principal{}, nil).library.Config.Realms {
		kdcs = append(kdcs, realm.Realm+" "+strings.Join(realm.KDC, " "))
	}
	slices.Sort(kdcs)
	got := fmt.Sprint(kdcs, p.clockSkew(), p.allows("dns_lookup_kdc"), p.allows("dns_canonicalize_hostname"),
		serverOf(p, "nfs@X.y.a.test"), serverOf(p, "nfs@x.b.test"), serverOf(p, "nfs@a.test"), serverOf(p, "nfs/x.a.test@C"))
	if want := "[A.TEST [::1]:88 kdc.a.test:750 B.TEST kdc.b.test:88] 10m0s false true nfs/x.y.a.test@A.TEST nfs/x.b.test@B.TEST nfs/a.test@ nfs/x.a.test@C"; got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	t.Setenv("KRB5CCNAME", "")
	if _, err, _ := meet(t, &Initiator{ConfigFile: file}, must(NewAcceptor(r.Keytab)), 0); err != nil {
		t.Error(err)
	}

	_, err := loadProfile(write(t, file, "include "+file))
	wantError(t, err, "includes itself")
	_, err = loadProfile(write(t, file, "[realms]\n\nkdc filer"))
	wantError(t, err, "krb5.conf, line 3")
}

// withKDC returns an Initiator whose KDC is a function that gets each connection.
func withKDC(t *testing.T, serve func(net.Conn)) *Initiator {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { l.Close() })
	go func() {
		for {
			conn, err := l.Accept()
			if err != nil {
				return
			}
			serve(conn)
			_, _ = io.Copy(io.Discard, conn)
			conn.Close()
		}
	}()
	config := fmt.Sprintf("[realms]\n%s = {\nkdc = %v\n}\n", krb5test.Name, l.Addr())
	return &Initiator{Keytab: krb5test.New(t, server, 18).Keytab, ConfigFile: write(t, filepath.Join(t.TempDir(), "conf"), config)}
}

func TestTroubleWithTheKDC(t *testing.T) {
	refusal := func(code int32) string {
		e := messages.NewKRBError(types.NewPrincipalName(1, "krbtgt"), krb5test.Name, code, "\x1b[2J")
		b := must(e.Marshal())
		return "\x00\x00\x00" + string([]byte{byte(len(b))}) + string(b)
	}
	for reply, want := range map[string]string{
		"SSH-2.0-OpenSSH\r\n":                          "is no KDC",
		"\x00\x00\x00\x02hi":                           "cannot be trusted",
		refusal(errorcode.KRB_AP_ERR_SKEW):             "clock skew",
		refusal(errorcode.KDC_ERR_C_PRINCIPAL_UNKNOWN): "no principal",
		refusal(errorcode.KDC_ERR_POLICY):              "KDC_ERR_POLICY",
	} {
		_, _, err := withKDC(t, func(c net.Conn) { _, _ = io.WriteString(c, reply) }).Initiate(t.Context(), target)
		wantError(t, err, want, "KDC of EXAMPLE.TEST")
	}
	ctx, cancel := context.WithCancel(t.Context())
	_, _, err := withKDC(t, func(net.Conn) { cancel() }).Initiate(ctx, target)
	if errors.Is(err, os.ErrDeadlineExceeded) || err == nil {
		t.Errorf("a silent KDC outlasts the context: %v", err)
	}
}

func FuzzContextToken(f *testing.F) {
	r := krb5test.New(f, server, 17)
	i, a := &Initiator{Cache: r.Login(f, "alice", time.Hour)}, must(NewAcceptor(r.Keytab))
	token, finish, _ := i.Initiate(f.Context(), target)
	answer, _, _, _ := a.Accept(token)
	f.Add(token)
	f.Add(answer.Token)
	f.Fuzz(func(t *testing.T, token []byte) {
		if answer, _, caller, err := a.Accept(token); (err == nil) != (answer.Major == 0) || err == nil && caller.Local != "alice" {
			t.Errorf("accepted as %+v with the status %#x and %v", caller, answer.Major, err)
		}
		if c, err := finish(gss.Answer{Token: token}); err == nil && c.Expiry().IsZero() {
			t.Error("a context has no end")
		}
	})
}

func FuzzFiles(f *testing.F) {
	r := krb5test.New(f, server, 17)
	f.Add(must(os.ReadFile(r.Keytab)))
	f.Add(must(os.ReadFile(r.Login(f, "alice", time.Hour))))
	f.Add([]byte("include x\n[libdefaults]\npermitted_enctypes = aes -aes128-cts\n[realms]\nR = {\nkdc = a\n}\n[domain_realm]\n.b = R"))
	f.Fuzz(func(t *testing.T, b []byte) {
		keys, _ := parseKeytab(b)
		if c := parseCache(b); len(keys) > len(b) || c != nil && len(c.tickets) > len(b) {
			t.Error("a file has more entries than bytes")
		}
		p := profile{}
		if p.parse("file", string(b), nil, func(string, string, []string) error { return nil }) == nil {
			newKDC(t.Context(), p, serverOf(p, "nfs@a.b"), nil).close()
		}
	})
}
