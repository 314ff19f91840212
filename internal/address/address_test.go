package address_test

import (
	"reflect"
	"testing"

	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/internal/testkit/parsetest"
)

func TestPeer(t *testing.T) {
	parsetest.Check(t, func(s string) (string, error) { return address.Peer(s, address.RDMAPort) }, map[string]string{
		"nfs1": "nfs1:20049", "nfs1.example.:1": "nfs1.example.:1", "192.0.2.2": "192.0.2.2:20049", " 192.0.2.2:02049 ": "192.0.2.2:2049",
		"::1": "[::1]:20049", "[::1]": "[::1]:20049", "[::1]:7": "[::1]:7", "2001:db8::2:7": "[2001:db8::2:7]:20049", "fe80::1%eth0": "[fe80::1%eth0]:20049",
		"rdma://nfs1": "nfs1:20049", "NFS://nfs1:7/export": "nfs1:7", "nfs://nfs1:/export": "nfs1:20049", "nfs://[fe80::1%25eth0]/": "[fe80::1%eth0]:20049",
	}, "", ":7", "nfs1:", "nfs1:0", "nfs1:65536", "nfs1:-1", "nfs1:nfs", "[::1", "[::1]7", "[nfs1]", "::1:20049", "a:b:c", "192.0.2.256", "20049",
		"nfs1:/export", "tcp://nfs1", "a b", "root@nfs1", "a\nb")
}

func TestListen(t *testing.T) {
	parsetest.Check(t, func(s string) (string, error) { return address.Listen(s, address.RDMAPort) }, map[string]string{
		"": ":20049", ":0": ":0", "7": ":7", "0.0.0.0": "0.0.0.0:20049", "::": "[::]:20049", "rdma://:7": ":7",
	}, "70000", ":x")
}

func TestRemotePlace(t *testing.T) {
	parsetest.Check(t, func(s string) (string, error) {
		r, err := address.ParseRemote(s)
		return r.Addr() + " " + r.Path, err
	}, map[string]string{
		"nfs1:/e/f": "nfs1:20049 /e/f", "nfs1:7:/e/a:/b c%20?": "nfs1:7 /e/a:/b c%20?", "[::1]:/f": "[::1]:20049 /f", "[::1]:7:/f": "[::1]:7 /f",
		"nfs1://e/f": "nfs1:20049 //e/f", "nfs:/e": "nfs:20049 /e", "nfs://nfs1/e/a%20b%3F": "nfs1:20049 /e/a b?", "nfs://[::1]:7/e/": "[::1]:7 /e/",
		"nfs://nfs1:/e/f": "nfs1:20049 /e/f", " NFS://h?tcp\r\n": "h:2049 /", "nfs://h/x?nfsport=7": "h:7 /x", "nfs://h:7/x?port=7": "h:7 /x",
		"nfs://h/x?port=0": "h:20049 /x", "nfs://[fe80::1%eth0]/x": "[fe80::1%eth0]:20049 /x",
	}, "nfs1", "nfs1:f", "/e/f", ":/e/f", "./a:/b", "nfs://nfs1/100%", "nfs:///f", "nfs://ann@h/", "nfs://h/a#b", "nfs://h:7/x?port=8")
}

func TestRemoteOptions(t *testing.T) {
	parsetest.Check(t, func(options string) (string, error) {
		r, err := address.ParseRemote("nfs://h/x?" + options)
		return r.String()[len("nfs://h/x"):], err
	}, map[string]string{
		"": "", "vers=": "", "vers=4": "?vers=4.1", "version=4": "?vers=4.1", "nfsvers=3": "?vers=3", "v4.2": "?vers=4.2", "vers=3&nfsvers=3": "?vers=3",
		"minorversion=2,vers=4": "?vers=4.2", "proto=tcp6": "?proto=tcp", "proto=rdma6": "?proto=rdma", "uid=4294967294&gid=-2": "?gid=4294967294&uid=4294967294",
		"uid=0": "?uid=0", "rw,hard,tcp, rsize=65536,nolock": "?proto=tcp&rsize=65536", "sec=krb5p&xprtsec=tls": "?sec=krb5p&xprtsec=tls",
		"remoteports=192.0.2.254-192.0.3.0~192.0.2.9": "?remoteports=192.0.2.254~192.0.2.255~192.0.3.0~192.0.2.9",
	}, "vers=4.0", "vers=2", "vers=4&minorversion=0", "vers=3&minorversion=1", "vers=3&version=4", "udp", "tcp,rdma", "soft", "ro", "uid=ann", "uid=4294967296",
		"mountport=65536", "nconnect=-1", "sec=spkm", "remoteports=h", "remoteports=192.0.2.2-192.0.2.1", "localports=10.0.0.0-11.0.0.0", "%zz")
}

func FuzzRemote(f *testing.F) {
	f.Add("nfs://[fe80::1%25a-b]:7/a%20b?vers=4&uid=1&localports=fe80::2%25a-b")
	f.Add("h:/a?b#c%")
	f.Add("café:/\xff")
	f.Fuzz(func(t *testing.T, s string) {
		r, err := address.ParseRemote(s)
		if err != nil {
			return
		}
		if again, err := address.ParseRemote(r.String()); err != nil || !reflect.DeepEqual(again, r) {
			t.Errorf("%q is %+v, but its URL, %s, is %+v: %v", s, r, r.String(), again, err)
		}
	})
}
