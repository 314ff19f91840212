//go:build lab

package otlp

import (
	"fmt"
	"html"
	"io"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/xprt"
)

const (
	serverAddr, statusAddr = "127.0.0.1:20049", "127.0.0.1:9464"
	victim                 = "127.0.0.12"
)

var (
	bystanders  = []string{"127.0.0.11", "127.0.0.13"}
	serverFlags = []string{"--provider", "iwarp", "--no-polling", "--metrics", statusAddr, "--slow", "100ms"}
)

// A scene is a server with a status page, and its clients.
type scene struct {
	*testing.T
	rpcping, dir string
}

func newScene(t *testing.T) scene { return scene{t, lab.Build(t, "cmd/rpcping"), lab.TempDir(t)} }

func (s scene) client(from string, args ...string) *lab.Process {
	return lab.Start(s, s.rpcping, append(args, "--provider", "iwarp", "--no-polling", "--source", from)...)
}

// serve starts the test program's server, and two clients that make a call now and then.
func (s scene) serve() {
	lab.Start(s, s.rpcping, append([]string{"serve", "--listen", serverAddr}, serverFlags...)...).WaitFor(s, "listening on")
	for _, from := range bystanders {
		s.client(from, serverAddr, "--interval", "20ms", "-c", "100000").WaitFor(s, "seq=")
	}
}

func (s scene) get(path string) string {
	resp, err := http.Get("http://" + statusAddr + path)
	must(s.T, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	must(s.T, err)
	return string(body)
}

// page returns the status page as text, with a bar between a table's cells.
func (s scene) page() string {
	_, body, _ := strings.Cut(s.get("/"), "</style>")
	body = regexp.MustCompile(`<t[dh]\b[^>]*>`).ReplaceAllString(body, "|")
	return html.UnescapeString(regexp.MustCompile(`<[^>]*>`).ReplaceAllString(body, " "))
}

// trace returns what "rpcping trace" makes of the server's recorder and of other files.
func (s scene) trace(args ...string) string {
	file := filepath.Join(s.dir, "server.json")
	must(s.T, os.WriteFile(file, []byte(s.get("/trace")), 0o644))
	return lab.Run(s, s.rpcping, append([]string{"trace", file}, args...)...)
}

// await waits until what view returns has the form after the victim's address.
// No bystander may then have it.
func (s scene) await(view func() string, form string) {
	s.Helper()
	after := func(peer string) *regexp.Regexp { return regexp.MustCompile(regexp.QuoteMeta(peer) + `:\d+` + form) }
	text := view()
	for end := time.Now().Add(time.Minute); !after(victim).MatchString(text); text = view() {
		if time.Now().After(end) {
			s.Fatalf("%s is not followed by %q:\n%s", victim, form, text)
		}
		time.Sleep(200 * time.Millisecond)
	}
	s.Log(text)
	for _, peer := range bystanders {
		if after(peer).MatchString(text) {
			s.Errorf("%s is blamed too", peer)
		}
	}
}

func (s scene) awaitTrace(form string, args ...string) {
	s.Helper()
	s.await(func() string { return s.trace(args...) }, form)
}

func TestTroubleIsASlowDisk(t *testing.T) {
	s := newScene(t)
	s.serve()
	c, err := xprt.Dial(t.Context(), iwarp.New(&iwarp.Config{Source: netip.MustParseAddr(victim)}), serverAddr, nil)
	must(t, err)
	defer c.Close()
	_, err = load.Run(t.Context(), c, load.Config{Procedure: testprog.Sleep, Size: 300, Count: 3})
	must(t, err)
	s.await(s.page, `( *\|[^|]*){8}\|([3-9]\d\d ms|[\d.]+ s)`) // in the handler
	s.awaitTrace(` +3 +([3-9]\d\d ms|[\d.]+ s) .* server\n`)
}

func TestTroubleIsAFullDisk(t *testing.T) {
	s := newScene(t)
	// The small file system is in a mount namespace that ends with the server.
	script := fmt.Sprintf(`mkdir %[1]s/export && mount -t tmpfs -o size=1m none %[1]s/export &&
		exec setpriv --reuid 65534 --regid 65534 --clear-groups "$0" nfs serve %[1]s/export --state %[1]s/state --listen rdma://%[2]s "$@"`, s.dir, serverAddr)
	lab.StartCommand(t, exec.Command("unshare", append([]string{"--mount", "sh", "-c", script, s.rpcping}, serverFlags...)...)).WaitFor(t, "serving")
	put := func(from string, size int, flags ...string) (status int) {
		file := filepath.Join(s.dir, from)
		must(t, os.WriteFile(file, testprog.Pattern(size), 0o644))
		_, status = s.client(from, append([]string{"nfs", "put", file, "nfs://" + serverAddr + "/" + from}, flags...)...).Wait(t)
		return status
	}
	kept := filepath.Join(s.dir, "client.json")
	if put(bystanders[0], 1000) != 0 || put(bystanders[1], 1000) != 0 || put(victim, 4<<20, "--slow", "1m", "--trace", kept) == 0 {
		t.Fatal("the small files must fit, and the large one must not")
	}
	s.awaitTrace(`.*\n  \d+ calls? failed: NFS4ERR_NOSPC`)
	if page := s.page(); !regexp.MustCompile(`nfs4/WRITE.*\d NFS4ERR_NOSPC`).MatchString(page) {
		t.Errorf("the page is %s", page)
	}
	if out := lab.Run(t, s.rpcping, "trace", kept); !strings.Contains(out, "failed: NFS4ERR_NOSPC") {
		t.Errorf("the client kept %s", out)
	}
}

func TestTroubleIsPacketLoss(t *testing.T) {
	for _, op := range []string{"write", "read"} {
		t.Run(op, func(t *testing.T) {
			s := newScene(t)
			s.serve()
			nft := func(script string) { lab.StartCommand(t, exec.Command("nft", script)).Success(t) }
			nft(fmt.Sprintf(`table ip loss { chain in { type filter hook input priority 0;
				ip saddr %[1]s numgen random mod 100 < 8 drop; ip daddr %[1]s numgen random mod 100 < 8 drop; }; }`, victim))
			defer nft("delete table ip loss")
			s.client(victim, "bench", serverAddr, "--op", op, "--size", "256k", "--depth", "4", "--duration", "5m")
			s.await(s.page, `.*\d\d (retransmits|out_of_order)`)
			s.awaitTrace(`.*\n(  .*hung.*\n)?  The cause is packet loss`)
		})
	}
}

func TestTroubleIsTooFewCredits(t *testing.T) {
	s := newScene(t)
	s.serve()
	file := filepath.Join(s.dir, "client.json")
	s.client(victim, "bench", serverAddr, "--credits", "1", "--depth", "32", "-c", "200", "--trace", file).Success(t)
	s.awaitTrace(`.* credit wait\n`, file)
	if out := s.trace(file, "--peer", victim); !strings.Contains(out, "Most time went to: credit wait.") || strings.Contains(out, bystanders[0]) {
		t.Errorf("for that peer alone: %s", out)
	}
}

func TestTroubleIsAFrozenClient(t *testing.T) {
	s := newScene(t)
	s.serve()
	client := s.client(victim, "bench", serverAddr, "--op", "write", "--size", "4m", "--depth", "16", "--duration", "5m")
	s.await(s.page, `.*\d MiB`) // It is under way.
	defer client.Signal(t, syscall.SIGCONT)
	// The client may stop at a moment when the server wants nothing of it.
	for range 100 {
		client.Signal(t, syscall.SIGSTOP)
		if time.Sleep(500 * time.Millisecond); strings.Contains(s.page(), "|read") {
			break
		}
		client.Signal(t, syscall.SIGCONT)
		time.Sleep(100 * time.Millisecond)
	}
	s.await(s.page, `.*\|[\d.]+ s *\|read`)
	s.awaitTrace(`.* wire\n  \d+ calls? hung, waiting for: read.*frozen`)
}
