package service

import (
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestAllowListForms(t *testing.T) {
	var l AllowList
	if err := l.Add("192.0.2.7, 198.51.100.9/24,[2001:db8::]/32,::ffff:203.0.113.0/120,fe80::1 10.1.0.0/255.255.0.0,"); err != nil {
		t.Fatal(err)
	}
	for addr, want := range map[string]bool{
		"192.0.2.7": true, "::ffff:192.0.2.7": true, "198.51.100.200": true, "2001:db8::5": true, "203.0.113.1": true, "fe80::1%eth0": true,
		"10.1.2.3": true, "10.2.0.1": false, "127.0.0.1": false, "192.0.2.8": false, "2001:db9::5": false,
	} {
		if err := l.check(netip.MustParseAddr(addr)); (err == nil) != want {
			t.Errorf("%s: %v", addr, err)
		}
	}
}

func writeList(t *testing.T, l *AllowList, text string) error {
	t.Helper()
	if l.File == "" {
		l.File = filepath.Join(t.TempDir(), "allow")
	}
	if err := os.WriteFile(l.File, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	_, err := l.Load()
	return err
}

func TestAllowFile(t *testing.T) {
	var l AllowList
	for _, step := range []struct{ text, complaint, allowed string }{
		{"# the lab\r\n192.0.2.1, 192.0.2.2\t# two\r\n\r\n2001:db8::/32", "", "192.0.2.1 192.0.2.2 2001:db8::1"},
		{"192.0.2.3\nnfs1\n", `line 2: "nfs1"`, "192.0.2.1 192.0.2.2 2001:db8::1"},
		{strings.Repeat("192.0.2.3\n", 1<<20/10+1), "longer than", "192.0.2.1 192.0.2.2 2001:db8::1"},
		{"192.0.2.3", "", "192.0.2.3"},
		{"\ufeff192.0.2.1\n", "", "192.0.2.1"},
		{"# CR alone\r192.0.2.2\r#192.0.2.1\r", "", "192.0.2.2"},
		{"\xff\xfe" + strings.Join(strings.Split("192.0.2.3\r\n", ""), "\x00") + "\x00", "", "192.0.2.3"},
		{"# B\xfcro\n\"192.0.2.1\";\"192.0.2.2\"\u00a0\n", "", "192.0.2.1 192.0.2.2"},
		{"\r\r192.0.2.0/255.0.255.0", "line 3", "192.0.2.1 192.0.2.2"},
		{"# nobody", "", ""},
	} {
		if err := writeList(t, &l, step.text); (err == nil) != (step.complaint == "") || err != nil && !strings.Contains(err.Error(), step.complaint) {
			t.Errorf("%.40q: %v; want %q", step.text, err, step.complaint)
		}
		for addr := range strings.FieldsSeq("192.0.2.1 192.0.2.2 192.0.2.3 2001:db8::1") {
			if err := l.check(netip.MustParseAddr(addr)); (err == nil) != strings.Contains(step.allowed, addr) {
				t.Errorf("after %.40q, %s: %v", step.text, addr, err)
			}
		}
	}
}

func TestNoListAllowsOnlyLoopback(t *testing.T) {
	for addr, want := range map[string]bool{"127.0.0.1": true, "::ffff:127.9.9.9": true, "::1": true, "192.0.2.1": false, "fe80::1": false} {
		if err := new(AllowList).check(netip.MustParseAddr(addr)); (err == nil) != want {
			t.Errorf("%s: %v", addr, err)
		}
	}
}
