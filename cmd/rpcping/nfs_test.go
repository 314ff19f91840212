package main

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/loopback"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
)

var nfsData = testprog.Pattern(100*nfstest.BlockSize + 1)

// eachTransport runs a test with each value that --provider or --tcp can give a copy here.
func eachTransport(t *testing.T, test func(t *testing.T, transport string)) {
	transports := []string{"iwarp", "tcp"}
	if runtime.GOOS == "linux" {
		transports = append(transports, "roce", "shm")
	}
	for _, transport := range transports {
		t.Run(transport, func(t *testing.T) { test(t, transport) })
	}
}

// providerFor returns the provider on which a server listens beside TCP.
func providerFor(transport string) string { return strings.Replace(transport, "tcp", "iwarp", 1) }

// nfsArgs makes a command's arguments from its line, in which @ is the server's address.
func nfsArgs(line, transport string, rdma, tcp netip.AddrPort) []string {
	addr, flag := rdma, "--provider="+transport
	if transport == "tcp" {
		addr, flag = tcp, "--tcp"
	}
	return append(strings.Fields(strings.ReplaceAll(line, "@", addr.String())), flag, "--mount-port", fmt.Sprint(tcp.Port()))
}

func startNFS(ctx context.Context, t *testing.T, faults nfstest.Faults) (*nfstest.Server, func(line string) outcome) {
	return startNFSOn(ctx, t, "iwarp", faults)
}

// startNFSOn moves to an empty directory, and returns a server and a way to run a command against it.
func startNFSOn(ctx context.Context, t *testing.T, transport string, faults nfstest.Faults) (*nfstest.Server, func(line string) outcome) {
	t.Chdir(t.TempDir())
	p, err := provider.New(providerFor(transport), nil)
	nfstest.Must(t, err)
	s := nfstest.Start(t, p, loopback.Addr(), faults)
	return s, func(line string) outcome {
		return rpcpingContext(ctx, nfsArgs(line, transport, s.Addr, netip.AddrPortFrom(s.Addr.Addr(), s.MountPort))...)
	}
}

func writeFile(t *testing.T, name string, data []byte) {
	t.Helper()
	if err := os.WriteFile(name, data, 0o600); err != nil {
		t.Fatal(err)
	}
}

// wantFiles checks all that is in the working directory.
func wantFiles(t *testing.T, want map[string][]byte) {
	t.Helper()
	got := map[string][]byte{}
	entries, _ := os.ReadDir(".")
	for _, e := range entries {
		got[e.Name()], _ = os.ReadFile(e.Name())
	}
	if !maps.EqualFunc(got, want, bytes.Equal) {
		t.Errorf("the directory has %v; want %v, and their contents", slices.Sorted(maps.Keys(got)), slices.Sorted(maps.Keys(want)))
	}
}

func TestNFSPutAndGet(t *testing.T) {
	s, nfs := startNFS(t.Context(), t, nfstest.Faults{MaxIO: 5001})
	writeFile(t, "a", nfsData)
	writeFile(t, "empty", nil)
	s.SetFile("sub/other", nil)
	nfs("nfs put a @:/export/b --uid 4294967294 --gid 8").want(t, cli.ExitOK, "819201 bytes", "over iwarp")
	if got, _ := s.File("b"); !bytes.Equal(got, nfsData) || s.Cred().UID != 4294967294 || s.Cred().GID != 8 {
		t.Errorf("%d bytes were committed, by %+v", len(got), s.Cred())
	}
	nfs("nfs put empty nfs://@/export/sub/?nfsvers=3").want(t, cli.ExitOK, "/export/sub/empty: 0 bytes")
	nfs("nfs get @:/export/b . --json").want(t, cli.ExitOK, `"errors":0,`, `"bytes":819201,`)
	nfs("nfs get @:/export/sub/empty a").want(t, cli.ExitOK)
	if res := nfs("nfs get @:/export/b -"); res != (outcome{stdout: string(nfsData)}) {
		t.Errorf("to standard output: status %d, %d bytes, %q", res.status, len(res.stdout), res.stderr)
	}
	wantFiles(t, map[string][]byte{"a": nil, "b": nfsData, "empty": nil})
	if s.Mounts() != 0 {
		t.Errorf("%d mounts are left", s.Mounts())
	}
}

func TestNFSGetKeepsLinkAndMode(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("needs symbolic links and modes")
	}
	s, nfs := startNFS(t.Context(), t, nfstest.Faults{})
	s.SetFile("f", nfsData)
	writeFile(t, "target", []byte("old"))
	if err := os.Symlink("target", "link"); err != nil {
		t.Fatal(err)
	}
	nfs("nfs get @:/export/f link").want(t, cli.ExitOK)
	wantFiles(t, map[string][]byte{"link": nfsData, "target": nfsData})
	if info, err := os.Stat("target"); err != nil || info.Mode() != 0o600 {
		t.Errorf("%v, %v", info, err)
	}
}

func TestNFSErrorsAreOneLine(t *testing.T) {
	s, nfs := startNFS(t.Context(), t, nfstest.Faults{Only: 3, Before: func(op string, _ int) nfstest.Status {
		return map[string]nfstest.Status{"COMMIT": nfstest.NoSpace}[op]
	}})
	s.SetFile("f", nfsData)
	s.SetFile("sub/f", nil)
	s.SetLink("link", "f")
	writeFile(t, "a", nfsData)
	for line, want := range map[string]string{
		"nfs get @:/export/missing b":        "/export/missing: no such file or directory",
		"nfs get @:/export/missing/f b":      "directory missing: no such file or directory",
		"nfs get @:/export/sub b":            "is a directory",
		"nfs get @:/missing/f b":             `cannot mount /missing: permission denied (MNT3ERR_ACCES); the server exports /export, /private\x1b[2J`,
		"nfs get @:/export/f missing/b":      "cannot write missing/b",
		"nfs put missing @:/export/f":        "cannot read missing",
		"nfs get @:/export/link b":           "is a symbolic link",
		"nfs put a @:/export/link":           "is a symbolic link",
		"nfs put a @:/export/sub":            "is a directory",
		"nfs ls @:/export/missing":           "/export/missing: no such file or directory",
		"nfs get -r @:/export/missing b":     "/export/missing: no such file or directory",
		"nfs put -r . @:/export/missing/new": "directory missing: no such file or directory",
		"nfs put . @:/export/f":              "it is a directory",
		"nfs put a @:/export":                "the export itself",
		"nfs put a @:/export/g":              "COMMIT: no space left",
	} {
		res := nfs(line)
		if res.want(t, cli.ExitFailed, want); strings.Count(res.stderr, "\n") != 1 || res.stdout != "" {
			t.Errorf("%s: %+v", line, res)
		}
	}
	if res := nfs("nfs get @:/export/missing b --json"); res.status != cli.ExitFailed || !strings.Contains(res.stdout, `"errors":1,`) {
		t.Errorf("%+v", res)
	}
	if got, _ := s.File("f"); !bytes.Equal(got, nfsData) {
		t.Error("a put that could not start changed the file")
	}
	wantFiles(t, map[string][]byte{"a": nfsData})
}

func TestNFSGetLeavesNoPartialFile(t *testing.T) {
	eachTransport(t, func(t *testing.T, transport string) {
		for how, want := range map[string]string{"error": "ERR_IO", "Ctrl-C": "rpcping: interrupted", "SIGHUP": "rpcping: interrupted"} {
			if how == "SIGHUP" && (runtime.GOOS == "windows" || signal.Ignored(syscall.SIGHUP)) {
				continue
			}
			ctx, interrupt := context.WithCancel(t.Context())
			s, nfs := startNFSOn(ctx, t, transport, nfstest.Faults{Before: func(op string, n int) nfstest.Status {
				if op != "READ" || n != 70 {
					return 0
				}
				if old, _ := os.ReadFile("old"); string(old) != "old" {
					t.Error("the file was touched before the copy was whole")
				}
				switch how {
				case "error":
					return nfstest.IO
				case "Ctrl-C":
					interrupt()
				default:
					self, _ := os.FindProcess(os.Getpid()) // On Unix it never fails.
					if err := self.Signal(syscall.SIGHUP); err != nil {
						t.Error(err)
					}
				}
				<-ctx.Done()
				return 0
			}})
			s.SetFile("f", nfsData)
			writeFile(t, "old", []byte("old"))
			nfs("nfs get @:/export/f old").want(t, cli.ExitFailed, want)
			wantFiles(t, map[string][]byte{"old": []byte("old")})
			interrupt()
		}
	})
}

func TestNFSPutFromAPipe(t *testing.T) {
	defer func(stdin *os.File) { os.Stdin = stdin }(os.Stdin)
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	s, nfs := startNFS(ctx, t, nfstest.Faults{Before: func(op string, n int) nfstest.Status {
		if op == "WRITE" && n == 2 {
			interrupt()
		}
		return 0
	}})
	feed := func(data []byte) *os.File {
		r, w, err := os.Pipe()
		if err != nil {
			t.Fatal(err)
		}
		os.Stdin = r
		go func() {
			if _, _ = w.Write(data); len(data) < nfstest.BlockSize {
				w.Close()
			}
		}()
		return w
	}
	feed([]byte("short"))
	nfs("nfs put - @:/export/f").want(t, cli.ExitOK, "5 bytes")
	if got, _ := s.File("f"); string(got) != "short" {
		t.Errorf("the server has %q", got)
	}
	defer feed(nfsData[:nfstest.BlockSize]).Close() // and then the writer stalls
	nfs("nfs put - @:/export/f").want(t, cli.ExitFailed, "rpcping: interrupted")
	if got, _ := s.File("f"); string(got) != "short" {
		t.Errorf("after an interrupted put the server has %d bytes", len(got))
	}
}

func TestNFSPathOnAServerThatMountsAnything(t *testing.T) {
	s, nfs := startNFS(t.Context(), t, nfstest.Faults{Only: 3, Mount: nfstest.AnyPath})
	s.SetFile("f", []byte("top"))
	s.SetFile("sub/f", []byte("old"))
	writeFile(t, "new", []byte("new"))
	nfs("nfs put new @:/sub/f").want(t, cli.ExitOK)
	nfs("nfs put new @:/no/such/f").want(t, cli.ExitFailed, "directory no/such: no such file")
	nfs("nfs get @:/f top").want(t, cli.ExitOK)
	nfs("nfs get @:/sub/f .").want(t, cli.ExitOK)
	wantFiles(t, map[string][]byte{"new": []byte("new"), "top": []byte("top"), "f": []byte("new")})
}

func TestNFSVersionsAndOddServers(t *testing.T) {
	noCommit := func(op string, _ int) nfstest.Status {
		return map[string]nfstest.Status{"COMMIT": nfstest.ProcUnavail}[op]
	}
	for name, tc := range map[string]struct {
		faults nfstest.Faults
		flags  string
		v4     bool
	}{
		"3":              {flags: "--vers 3"},
		"4":              {flags: "--vers 4", v4: true},
		"only 4.1":       {faults: nfstest.Faults{Only: 4}, v4: true},
		"no COMMIT":      {faults: nfstest.Faults{Only: 3, Eager: true, Before: noCommit}},
		"no exports":     {faults: nfstest.Faults{Only: 3, Mount: nfstest.OnlyExport}},
		"restless times": {faults: nfstest.Faults{Restless: true}, flags: "--ignore-mtime", v4: true},
	} {
		t.Run(name, func(t *testing.T) {
			s, nfs := startNFS(t.Context(), t, tc.faults)
			s.SetFile("sub/other", nil)
			writeFile(t, "a", nfsData)
			nfs("nfs put a @:/export/sub/f "+tc.flags).want(t, cli.ExitOK)
			nfs("nfs get @:/export/sub/f b "+tc.flags).want(t, cli.ExitOK)
			wantFiles(t, map[string][]byte{"a": nfsData, "b": nfsData})
			if v4 := s.Calls("SEQUENCE") > 0; v4 != tc.v4 || s.Mounts() != 0 {
				t.Errorf("version 4.1 was used: %v; %d mounts are left", v4, s.Mounts())
			}
		})
	}
}

func TestNFSOverTCP(t *testing.T) {
	s, _ := startNFS(t.Context(), t, nfstest.Faults{})
	writeFile(t, "a", nfsData)
	port := fmt.Sprint(s.MountPort)
	remote := fmt.Sprintf("%v:%s:/export/f", s.Addr.Addr(), port)
	rpcping(t, "nfs", "put", "a", remote, "--tcp", "--mount-port", port).want(t, cli.ExitOK, "over TCP")
	rpcping(t, "nfs", "get", remote, "b", "--tcp", "--vers", "4.1", "--json").want(t, cli.ExitOK, `"provider":"tcp"`)
	wantFiles(t, map[string][]byte{"a": nfsData, "b": nfsData})
}

func TestNFSGetNoticesAChange(t *testing.T) {
	eachTransport(t, func(t *testing.T, transport string) {
		for _, size := range []int{1, len(nfsData), len(nfsData) + 1} {
			var s *nfstest.Server
			s, nfs := startNFSOn(t.Context(), t, transport, nfstest.Faults{Before: func(op string, n int) nfstest.Status {
				if op == "READ" && n == 5 {
					s.SetFile("f", make([]byte, size))
				}
				return 0
			}})
			s.SetFile("f", nfsData)
			res := nfs("nfs get @:/export/f f")
			if res.want(t, cli.ExitFailed, "changed during the copy"); strings.Contains(res.stderr, "--ignore-mtime") != (size == len(nfsData)) {
				t.Errorf("replaced by %d bytes: %s", size, res.stderr)
			}
			wantFiles(t, nil)
		}
	})
}

func TestNFSPutCountsWhatItWritesAgain(t *testing.T) {
	var s *nfstest.Server
	s, nfs := startNFS(t.Context(), t, nfstest.Faults{Before: func(op string, n int) nfstest.Status {
		if op == "COMMIT" && n == 1 {
			s.Restart()
		}
		return 0
	}})
	writeFile(t, "a", nfsData)
	nfs("nfs put a @:/export/f --json").want(t, cli.ExitOK, `"bytes":819201,"bytes_rewritten":819201`)
	if got, _ := s.File("f"); !bytes.Equal(got, nfsData) {
		t.Errorf("%d bytes were committed", len(got))
	}
}

func TestNFSWaitsOutAGraceTime(t *testing.T) {
	s, nfs := startNFS(t.Context(), t, nfstest.Faults{Before: func(op string, n int) nfstest.Status {
		if op == "READ" && n <= 3 {
			return nfstest.Grace
		}
		return 0
	}})
	s.SetFile("f", []byte("data"))
	if res := nfs("nfs get @:/export/f -"); res.status != cli.ExitOK || res.stdout != "data" || strings.Count(res.stderr, "grace time") != 1 {
		t.Errorf("%+v", res)
	}
}
