//go:build linux

package main

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
)

// describeTree returns the mode and contents of all that is in dir.
func describeTree(t *testing.T, dir string) map[string]string {
	t.Helper()
	tree := map[string]string{}
	nfstest.Must(t, filepath.WalkDir(dir, func(name string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := os.Lstat(name)
		target, _ := os.Readlink(name)
		var data []byte
		if err == nil && info.Mode().IsRegular() {
			data, err = os.ReadFile(name)
		}
		tree[strings.TrimPrefix(name, dir)] = fmt.Sprintf("%v %s %.4x", info.Mode(), target, sha256.Sum256(data))
		return err
	}))
	return tree
}

func TestNFSTree(t *testing.T) {
	for _, version := range []string{"3", "4.1"} {
		t.Run(version, func(t *testing.T) {
			s, run := startNFS(t.Context(), t, nfstest.Faults{})
			nfs := func(line string) outcome { return run("nfs " + line + " --vers " + version) }
			nfstest.Must(t, os.MkdirAll("src/\xff/empty", 0o700))
			for i, name := range []string{"-", "a\nb", "\xff/\xfe", "large"} {
				writeFile(t, "src/"+name, nfstest.Noise(i*i*i*i*i*5000))
			}
			for name, target := range map[string]string{"loop": ".", "out": "/nowhere", "\xff/up": "../large"} {
				nfstest.Must(t, os.Symlink(target, "src/"+name))
			}
			want := describeTree(t, "src")

			nfs("put -r src @:/export/new").want(t, cli.ExitOK, "4 files, 1380000 bytes")
			nfs("put -r src/ @:/export").want(t, cli.ExitOK, "/export/src: 4 files")
			nfs("put -r src/. @:/export/new").want(t, cli.ExitOK) // over what is there
			nfs("get -r @:/export/new copy --json").want(t, cli.ExitOK, `"files":4`)
			nfs("get -r @:/export/new/. copy").want(t, cli.ExitOK)
			nfstest.Must(t, os.Mkdir("into", 0o700))
			nfs("get -r @:/export/src/ into").want(t, cli.ExitOK)
			for _, dir := range []string{"copy", "into/src"} {
				if got := describeTree(t, dir); !maps.Equal(got, want) {
					t.Errorf("%s has\n%q\nwant\n%q", dir, got, want)
				}
			}

			nfs("put -r src/large @:/export/one").want(t, cli.ExitOK, "1 file")
			nfs("get -r @:/export/one into").want(t, cli.ExitOK, "into/one: 1 file")
			nfstest.Must(t, syscall.Mkfifo("src/+pipe", 0o600))
			nfs("put -r src @:/export/piped").want(t, cli.ExitFailed, "+pipe: it is a device, a pipe", "1 failure, and 4 files copied")
			if _, ok := s.File("piped/large"); !ok {
				t.Error("a pipe stopped the copy")
			}
		})
	}
}

func TestNFSTreeStaysInItsDestination(t *testing.T) {
	s, nfs := startNFS(t.Context(), t, nfstest.Faults{})
	nfstest.Must(t, os.MkdirAll("outside", 0o700))
	s.SetLink("first/d", "../outside")
	s.SetLink("first/f", "../outside/f")
	s.SetFile("second/d/f", []byte("data"))
	s.SetFile("third/f", []byte("data"))
	nfs("nfs get -r @:/export/first copy").want(t, cli.ExitOK)
	nfs("nfs get -r @:/export/second/. copy").want(t, cli.ExitFailed, "cannot write copy/d")
	nfs("nfs get -r @:/export/third/. copy").want(t, cli.ExitOK)
	s.SetEntry("../outside/f")
	nfs("nfs get -r @:/export all").want(t, cli.ExitFailed, `the server lists "../outside/f"`)
	if got := describeTree(t, "outside"); len(got) != 1 {
		t.Errorf("outside the destination there is %q", got)
	}
}

func TestNFSList(t *testing.T) {
	s, nfs := startNFS(t.Context(), t, nfstest.Faults{})
	s.SetFile("d/b", []byte("12345"))
	s.SetFile("d/a\n\x1b[2J\xff/f", nil)
	s.SetLink("d/c", "to\tb")
	s.SetEntry("..")
	for line, want := range map[string]string{"@:/export/d": `a\n\x1b[2J\xff` + "\nb\nc\n", "@:/export/ --vers 4.1": "d\n", "@:/export/d/b": "b\n"} {
		if res := nfs("nfs ls " + line); res != (outcome{stdout: want}) {
			t.Errorf("ls %s: %+v", line, res)
		}
	}
	long := regexp.MustCompile(`^drwxr-xr-x 1 1000 100 +0 \S+ a\S+\n-rw-r----- 1 1000 100 +5 19\S+ b\nl.* c -> to\\tb\n$`)
	if res := nfs("nfs ls -l @:/export/d"); !long.MatchString(res.stdout) {
		t.Errorf("%+v", res)
	}
	nfs("nfs ls -l @:/export/d/b --json").want(t, cli.ExitOK, `"entries":[{"name":"b","mode":"-rw-r-----","links":1,"owner":"1000","group":"100","size":5,`)
}

// eachWay runs a test for put and for get, on each transport and version, against a server of the
// working directory. So the source and the destination are both in sight, as they are
// under a kernel's mount of the export. copyTo takes flags, sources and a destination.
func eachWay(t *testing.T, test func(t *testing.T, copyTo func(flags, sources, dst string) outcome)) {
	eachTransport(t, func(t *testing.T, transport string) {
		for _, verb := range []string{"put", "get"} {
			for _, version := range []string{"3", "4.1"} {
				t.Run(verb+"/"+version, func(t *testing.T) {
					t.Chdir(t.TempDir())
					_, nfs := serveDirOn(t, transport, ".", "--no-root-squash")
					test(t, func(flags, sources, dst string) outcome {
						if verb == "put" {
							dst = "@:/" + dst
						} else {
							sources = "@:/" + strings.ReplaceAll(sources, " ", " @:/")
						}
						return nfs(strings.Join([]string{"nfs", verb, flags, sources, dst, "--vers", version}, " "))
					})
				})
			}
		}
	})
}

func shell(t *testing.T, script string) string {
	t.Helper()
	out, err := exec.Command("sh", "-ec", script).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", script, err, out)
	}
	return strings.Join(strings.Fields(string(out)), " ")
}

func wantShell(t *testing.T, script, want string) {
	t.Helper()
	if got := shell(t, script); got != want {
		t.Errorf("%s: got %q, want %q", script, got, want)
	}
}

func TestCopyOntoItself(t *testing.T) {
	eachWay(t, func(t *testing.T, copyTo func(flags, sources, dst string) outcome) {
		writeFile(t, "only", nfsData)
		copyTo("", "only", "only").want(t, cli.ExitOK)
		wantFiles(t, map[string][]byte{"only": nfsData})

		shell(t, "rm only; mkdir -p d/sub; echo text >d/f")
		copyTo("-r", "d", "d/sub/copy").want(t, cli.ExitFailed, "d/sub/copy: it is the destination itself", "1 file copied")
		copyTo("-r", "d/.", "d").want(t, cli.ExitFailed, "it is the destination itself")
		wantShell(t, "find d | sort", "d d/f d/sub d/sub/copy d/sub/copy/f d/sub/copy/sub")
	})
}

func TestCopyOpensNothingWiderThanCp(t *testing.T) {
	eachWay(t, func(t *testing.T, copyTo func(flags, sources, dst string) outcome) {
		shell(t, `mkdir -p src/sealed ours/src; cd src; touch old open read-only setuid sealed/f
			chmod 666 open; chmod 444 read-only; chmod 4755 setuid; chmod 555 sealed
			cd ..; touch ours/src/old; chmod 600 ours/src/old
			chown 12:34 ours/src/old 2>/dev/null || true
			cp -a ours cps; cp -R src cps`)
		defer shell(t, "chmod -R u+w .")
		copyTo("-r", "src", "ours").want(t, cli.ExitOK)
		const describe = "; find . -printf '%p %m %U:%G\\n' | sort"
		wantShell(t, "cd ours"+describe, shell(t, "cd cps"+describe))
	})
}

func TestCopyKeepsHoles(t *testing.T) {
	eachWay(t, func(t *testing.T, copyTo func(flags, sources, dst string) outcome) {
		shell(t, "truncate -s 1000001 f; echo one >>f; truncate -s 3M f; echo two >>f; truncate -s 5000003 f")
		copyTo("", "f", "g").want(t, cli.ExitOK)
		shell(t, "cmp f g; test $(stat -c %b g) -le $(($(stat -c %b f) + 64))")
	})
}

func TestCopyPreserves(t *testing.T) {
	eachWay(t, func(t *testing.T, copyTo func(flags, sources, dst string) outcome) {
		shell(t, `mkdir -p src/d/sealed; cd src; echo 1 >f; ln f d/hard; ln -s nowhere link; mkfifo pipe; echo 2 >d/sealed/g
			chown -h 12:34 f link pipe d 2>/dev/null || true
			chmod 6750 f; chmod 3777 d; chmod 500 d/sealed
			find . -exec touch -h -d '2001-02-03 04:05:06.789' {} +`)
		defer shell(t, "chmod -R u+w .")
		const describe = "; find . -printf '%p %y %m %U:%G %n %T@ %l\\n' | sort"
		for _, flags := range []string{"", "--update"} {
			copyTo("-r --preserve "+flags, "src/.", "dst").want(t, cli.ExitOK)
			wantShell(t, "cd dst"+describe, shell(t, "cd src"+describe))
		}
	})
}

// Every level of a deep tree costs the same number of calls.
func TestTreeCostsWhatItsEntriesDo(t *testing.T) {
	eachWay(t, func(t *testing.T, copyTo func(flags, sources, dst string) outcome) {
		calls := func(levels int) uint64 {
			top := fmt.Sprint("top", levels)
			shell(t, fmt.Sprintf("mkdir %s; cd %[1]s; for i in $(seq %d); do echo $i >f; mkdir d; cd d; done", top, levels))
			var r cli.Report
			nfstest.Must(t, json.Unmarshal([]byte(copyTo("-r --json", top, "copy"+top).stdout), &r))
			shell(t, "diff -r "+top+" copy"+top)
			return r.Calls
		}
		const more, mostForALevel = 30, 12
		extra := calls(2+more) - calls(2)
		if t.Logf("%.1f calls for a directory and its file", float64(extra)/more); extra > more*mostForALevel {
			t.Error("that is too many")
		}
	})
}

func TestCopyChooses(t *testing.T) {
	eachWay(t, func(t *testing.T, copyTo func(flags, sources, dst string) outcome) {
		shell(t, `mkdir -p a/logs a/d/logs b to; ln -s f a/link
			for f in a/f a/g a/h a/x.tmp a/logs/1 a/d/logs/2 b/f top y.tmp; do echo $f >$f; done`)
		const flags = "-r --update --exclude *.tmp --exclude /logs/ --json"
		copyTo(flags, "a top y.tmp", "to").want(t, cli.ExitOK, `"files":5`)
		wantShell(t, "cd to; find . ! -type d | sort", "./a/d/logs/2 ./a/f ./a/g ./a/h ./a/link ./top")
		copyTo(flags, "a top", "to").want(t, cli.ExitOK, `"files":0`)
		shell(t, "echo new >a/f; touch -d 2001-01-01 to/a/f; echo longer >a/g; touch -d 2001-01-01 a/g")
		copyTo(flags, "a top", "to").want(t, cli.ExitOK, `"files":2`)
		wantShell(t, "cat to/a/f to/a/g", "new longer")

		copyTo("", "a/f missing b/f top", "to").want(t, cli.ExitFailed, "missing: no such file", "a/f goes to", "2 failures, and 2 files copied")
		wantShell(t, "cat to/f", "new")
	})
}

func TestNFSPutKeepsTheOldFile(t *testing.T) {
	eachTransport(t, func(t *testing.T, transport string) {
		for _, version := range []string{"3", "4.1"} {
			for _, want := range []string{"interrupted", "no space left", "a: it changed during the copy"} {
				ctx, interrupt := context.WithCancel(t.Context())
				s, nfs := startNFSOn(ctx, t, transport, nfstest.Faults{Before: func(op string, n int) nfstest.Status {
					switch {
					case op != "WRITE" || n != 5:
					case want == "interrupted":
						interrupt()
					case want == "no space left":
						return nfstest.NoSpace
					default:
						writeFile(t, "a", make([]byte, len(nfsData)))
					}
					return 0
				}})
				s.SetFile("f", []byte("old"))
				writeFile(t, "a", nfsData)
				nfstest.Must(t, os.Chtimes("a", time.Time{}, time.Unix(1e9, 0)))
				nfs("nfs put a @:/export/f --vers "+version).want(t, cli.ExitFailed, want)
				interrupt()
				if got, _ := s.File("f"); string(got) != "old" {
					t.Errorf("%s, %s: the file has %d bytes", version, want, len(got))
				}
				if res := rpcping(t, "nfs", "ls", s.TCPURL("/export", version)); res.stdout != "f\n" {
					t.Errorf("%s, %s: %+v", version, want, res)
				}
			}
		}
	})
}

func TestInterruptedCopySaysHowToFinish(t *testing.T) {
	t.Chdir(t.TempDir())
	shell(t, "mkdir src export; for i in $(seq 40); do echo $i >src/$i; done")
	dir, err := nfsd.OpenDir("export", &nfsd.DirConfig{StateDir: t.TempDir()})
	nfstest.Must(t, err)
	defer dir.Close()
	server, err := nfsd.New(dir, &nfsd.Config{NoRootSquash: true})
	nfstest.Must(t, err)
	defer server.Close()
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	s := &xprt.Server{Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		server.ServeRPC(ctx, req, resp)
		if whole, _ := filepath.Glob("export/new/[0-9]*"); len(whole) >= 5 {
			interrupt()
		}
	})}
	defer s.Close()
	l, err := xprt.Listen(ctx, iwarp.New(nil), "127.0.0.1:0")
	nfstest.Must(t, err)
	go func() { _ = s.Serve(l) }()

	put := []string{"nfs", "put", "-r", "--provider", "iwarp", "--vers", "4.1"}
	dst := l.Info().LocalAddr.String() + ":/new"
	rpcpingContext(ctx, append(put, "src", dst)...).want(t, cli.ExitFailed, "interrupted", "with --update, and with src/. as its source")
	left, _ := os.ReadDir("export/new")
	rpcping(t, append(put, "--update", "src/.", dst, "--json")...).want(t, cli.ExitOK, fmt.Sprintf(`"files":%d`, 40-len(left)))
	shell(t, "diff -r src export/new")
}

func TestUnreadableDirectoryCostsOnlyItself(t *testing.T) {
	eachTransport(t, func(t *testing.T, transport string) {
		t.Chdir(t.TempDir())
		shell(t, "mkdir -p e/a e/lost+found e/z; echo 1 >e/a/f; echo 2 >e/z/f; chmod -R a+rX e; chmod 0 e/lost+found")
		defer shell(t, "chmod -R u+rwx .")
		_, nfs := serveDirOn(t, transport, "e")
		for _, version := range []string{"3", "4.1"} {
			nfs("nfs get -r @:/ "+version+" --vers "+version).want(t, cli.ExitFailed, "/lost+found: ", "permission denied", "1 failure, and 2 files copied")
			wantShell(t, "cat "+version+"/[az]/f", "1 2")
		}
	})
}

// The server shows another directory under /export/inner than MOUNT gives for it.
func TestExportInsideAnExport(t *testing.T) {
	eachTransport(t, func(t *testing.T, transport string) {
		s, nfs := startNFSOn(t.Context(), t, transport, nfstest.Faults{
			Only:    3,
			Exports: []string{"/export", "/export/inner", "/export/refused"},
			Mount:   func(path string) string { return map[string]string{"/export": "outer", "/export/inner": "disk"}[path] },
		})
		for _, name := range []string{"outer/f", "outer/inner/covered", "outer/refused/covered", "disk/g"} {
			s.SetFile(name, nil)
		}
		nfs("nfs get -r @:/export copy").want(t, cli.ExitFailed, "/export/refused: it is an export of its own")
		wantShell(t, "find copy -type f | sort", "copy/f copy/inner/g")
		nfs("nfs ls @:/").want(t, cli.ExitOK, "/export\n/export/inner\n")
	})
}

func TestNFSMkdirRmDf(t *testing.T) {
	for _, version := range []string{"3", "4.1"} {
		t.Chdir(t.TempDir())
		_, run := serveDir(t, ".", "--no-root-squash")
		nfs := func(line string) outcome { return run("nfs " + line + " --vers " + version) }
		nfs("mkdir @:/x/y @:/a").want(t, cli.ExitFailed, "/x/y: ", "no such file")
		nfs("mkdir @:/a/").want(t, cli.ExitFailed, "exists")
		nfs("mkdir -p @:/a @:/a/b/c/d @:/kept").want(t, cli.ExitOK)
		shell(t, "touch a/b/c/d/f kept/f g; ln -s kept link; ln -s ../kept a/link")
		nfs("mkdir -p @:/g").want(t, cli.ExitFailed, "not a directory")
		nfs("rm @:/a").want(t, cli.ExitFailed, "-r removes one")
		nfs("rm -r @:/ @:/a/.. @:/kept/.").want(t, cli.ExitFailed, "rm takes no path")
		nfs("rm -r @:/missing @:/a @:/link/ @:/g").want(t, cli.ExitFailed, "/missing: no such file")
		wantShell(t, "find . | sort", ". ./kept ./kept/f")

		nfs("df @:/kept/f").want(t, cli.ExitOK, "available", "%", "/kept/f\n")
		nfs("df @:/ --json").want(t, cli.ExitOK, `"total":`+shell(t, "echo $(($(stat -f -c '%b * %S' .)))")+",")
	}
}

func TestCopyOfNamedEnds(t *testing.T) {
	for name, test := range map[string]func(*testing.T, func(string) outcome){
		"link over link": func(t *testing.T, nfs func(string) outcome) {
			shell(t, "ln -s f e/latest; echo mine >v1; ln -s v1 latest")
			for _, line := range []string{"-r @:/latest .", "--preserve @:/latest latest"} {
				nfs("nfs get "+line).want(t, cli.ExitOK)
				wantShell(t, "cat v1; readlink latest", "mine f")
			}
		},
		"pipe with preserve": func(t *testing.T, nfs func(string) outcome) {
			r, w, err := os.Pipe()
			nfstest.Must(t, err)
			defer r.Close()
			fmt.Fprint(w, "piped")
			w.Close()
			nfs(fmt.Sprintf("nfs put --preserve /dev/fd/%d @:/f", r.Fd())).want(t, cli.ExitOK)
			wantShell(t, "test ! -L e/f; cat e/f", "piped")
		},
		"stdout by name": func(t *testing.T, nfs func(string) outcome) {
			if res := nfs("nfs get @:/f /dev/stdout"); res != (outcome{stdout: "new\n"}) {
				t.Errorf("%+v", res)
			}
		},
		"parent of a link": func(t *testing.T, nfs func(string) outcome) {
			shell(t, "mkdir -p real/sub; ln -s real/sub link; echo mine >f")
			nfs("nfs get --preserve @:/f link/..").want(t, cli.ExitOK)
			wantShell(t, "cat f real/f", "mine new")
		},
		"new directory with a slash": func(t *testing.T, nfs func(string) outcome) {
			nfs("nfs get -r --preserve @:/ new/").want(t, cli.ExitOK)
		},
		"exclude and dot-dot": func(t *testing.T, nfs func(string) outcome) {
			shell(t, "mkdir -p p/sub; echo 1 >p/g")
			nfs("nfs put -r --exclude .* p/sub/.. @:/p").want(t, cli.ExitOK, "1 file")
		},
		"contents of several directories": func(t *testing.T, nfs func(string) outcome) {
			shell(t, "mkdir a b back; echo a >a/1; echo b >b/2; echo other >1")
			nfs("nfs put -r a/. b/. @:/").want(t, cli.ExitOK, "2 files")
			for _, line := range []string{"put -r a/. 1 @:/", "put -r a/1 1 @:/", "get -r @:/. @:/1 back", "get -r @:/1 @:/. back/"} {
				if res := nfs("nfs " + line); res.status == cli.ExitOK || !strings.Contains(res.stderr, "/1 already") {
					t.Errorf("%s: %+v", line, res)
				}
			}
			wantShell(t, "cat e/1 e/2 back/1", "a b a")
		},
		"update and hard links": func(t *testing.T, nfs func(string) outcome) {
			shell(t, "echo AAAA >a; touch -d 2001-01-01 a; ln a b; echo BBBB >e/a")
			if res := nfs("nfs put --preserve --update a b @:/"); res.status != cli.ExitOK || !strings.Contains(res.stderr, "hard links of 1 file") {
				t.Errorf("%+v", res)
			}
			wantShell(t, "cat e/a e/b", "BBBB AAAA")
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			shell(t, "mkdir e; echo new >e/f")
			_, nfs := serveDir(t, "e", "--no-root-squash")
			test(t, nfs)
		})
	}
}
