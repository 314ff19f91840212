//go:build linux

package main

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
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
			nfs("put -r src @:/export/piped").want(t, cli.ExitFailed, "+pipe is not a directory", "lacks 1 special file")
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
