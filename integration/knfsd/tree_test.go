//go:build lab

package knfsd_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xprtrdma/xprtrdma/integration/lab"
)

// TestTree copies a tree there by one version and back by the other. More of
// package nfs meets knfsd in interop/nfsclient.
func TestTree(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		c, local := newClient(t, g), lab.TempDir(t)
		lab.Run(t, "sh", "-ec", `cd "$0"; mkdir -p src/d/empty; echo text >"src/d/$(printf '\377')"; ln -s d src/link`, local)
		if err := os.WriteFile(filepath.Join(local, "src/data"), noise(1<<20+1), 0o644); err != nil {
			t.Fatal(err)
		}
		// The export is the root of version 4's tree.
		remote := map[string]string{"3": c.remote(""), "4.1": strings.Replace(c.remote(""), "/export", "", 1)}
		for there, back := range map[string]string{"3": "4.1", "4.1": "3"} {
			c.rpcping(t, "nfs", "put", "-r", local+"/src", remote[there]+there, "--vers", there)
			c.rpcping(t, "nfs", "get", "-r", remote[back]+there, local+"/"+there, "--vers", back)
			lab.Run(t, "diff", "-r", "--no-dereference", local+"/src", local+"/"+there)
		}
		if got := c.start(t, "nfs", "ls", remote["3"]+"4.1/d").Success(t); got != `\xff`+"\nempty" {
			t.Errorf("ls printed %q", got)
		}
	})
}

// describe prints all that --preserve keeps of the tree in the working directory, but
// for extended attributes.
const describe = `find . -printf '%p %y %m %U:%G %n %T@ %l\n' | LC_ALL=C sort; stat -c '%n %t:%T' device; md5sum file sparse`

// TestPreservedTree runs as root, who alone can give files away and make devices.
func TestPreservedTree(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		c, local := newClient(t, g), lab.TempDir(t)
		asRoot := func(program string, args ...string) *lab.Process {
			cmd := exec.Command(program, args...)
			cmd.Dir = local
			return lab.StartCommand(t, cmd)
		}
		shell := func(script string) string { return asRoot("sh", "-ec", script).Success(t) }
		nfs := func(args ...string) *lab.Process {
			return asRoot(lab.Build(t, "cmd/rpcping"), append([]string{"nfs", "-r", "--preserve", "--provider", c.provider}, args...)...)
		}
		shell(`mkdir -p src/dir/many; cd src; echo text >file; ln file dir/hard; ln -s nowhere link; mkfifo pipe; mknod device c 240 7
			truncate -s 8M sparse; echo data >>sparse; truncate -s 16M sparse
			for i in $(seq 150); do echo $i >dir/many/$i; done
			chown -h 1234:5678 file link pipe device dir; chmod 6750 file; chmod 3770 dir
			find . -exec touch -h -d '2001-02-03 04:05:06.789' {} +`)
		for _, name := range []string{"file", "dir"} {
			if err := unix.Setxattr(filepath.Join(local, "src", name), "user.colour", []byte("blue"), 0); err != nil {
				t.Fatal(err)
			}
		}
		want := shell("cd src; " + describe)

		// The export is the root of version 4's tree, and only 4.2 has extended attributes.
		there := strings.Replace(c.remote("copy"), "/export", "", 1)
		stopped := nfs("put", "src", there)
		g.Run(t, "until [ -n \"$(ls %s/copy/dir/many 2>/dev/null)\" ]; do sleep 0.05; done", c.dir)
		stopped.Signal(t, syscall.SIGINT)
		if out, status := stopped.Wait(t); status != 0 && !strings.Contains(out, "--update, and with src/. as its source") {
			t.Fatalf("the interrupted copy ended with %d: %s", status, out)
		}
		t.Log(nfs("put", "--update", "src/.", there).Success(t))
		if got := g.Run(t, "cd %s/copy; %s", c.dir, describe); got != want {
			t.Errorf("the server has\n%s\nwant\n%s", got, want)
		}
		g.Run(t, "test $(stat -c %%b %s/copy/sparse) -lt 100", c.dir)

		for version, from := range map[string]string{"": there, "3": c.remote("copy")} {
			back := "back" + version
			out := nfs("get", from, back, "--vers="+version).Success(t)
			if got := shell("cd " + back + "; test $(stat -c %b sparse) -lt 100; " + describe); got != want {
				t.Errorf("%s has\n%s\nwant\n%s", back, got, want)
			}
			for _, name := range []string{"file", "dir"} {
				value := make([]byte, 4)
				if _, err := unix.Getxattr(filepath.Join(local, back, name), "user.colour", value); version == "" && string(value) != "blue" {
					t.Errorf("the attribute of %s is %q, %v: %s", name, value, err, out)
				}
			}
		}
	})
}

// The mode of "listed" shows its ACL's mask, which is more than its group may do. "plain"
// has no ACL, in a directory that hands one down to each new file.
func TestReplacedFileKeepsItsACL(t *testing.T) {
	// The guest's only program that knows ACLs is tar.
	const setUp = `setacl() { tar c --format=pax --no-recursion --pax-option="SCHILY.acl.$1:=$(echo "$2" | tr , '\n')" $3 | tar xp --acls; }
		touch listed plain; chmod 640 plain; chown 65534:65534 listed plain
		setacl access user::rw-,user:1001:rw-,group::---,mask::rw-,other::--- listed
		setacl default user::rwx,user:1002:rwx,group::---,mask::rwx,other::--- .`
	const show = `tar c --acls listed plain | tar tvv --acls | awk '{print $1, $2}'`
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		c, source := newClient(t, g), filepath.Join(lab.TempDir(t), "new")
		lab.Run(t, "sh", "-c", `echo new >"$0"`, source)
		want := g.Run(t, "cd %s; %s; %s", c.dir, setUp, show)
		if !strings.Contains(want, "user:1001:rw-") {
			t.Fatalf("the files start with\n%s", want)
		}
		for version, dir := range map[string]string{"3": c.remote(""), "4.1": strings.Replace(c.remote(""), "/export", "", 1)} {
			for _, name := range []string{"listed", "plain"} {
				c.rpcping(t, "nfs", "put", source, dir+name, "--vers", version)
			}
			if got := g.Run(t, "cd %s; test -s listed -a -s plain; %s", c.dir, show); got != want {
				t.Errorf("after version %s the files have\n%s\nwant\n%s", version, got, want)
			}
		}
	})
}
