//go:build linux

package treecopy

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"testing"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func shell(t *testing.T, script string) string {
	t.Helper()
	out, err := exec.Command("sh", "-ec", script).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", script, err, out)
	}
	return strings.TrimSpace(string(out))
}

// copyAll returns the warnings of a copy.
func copyAll(t *testing.T, opts Options, src, dst Place) (c *Copier, warnings string) {
	t.Helper()
	warned := make(chan error, 10)
	opts.Recursive, opts.Warn = true, func(err error) { warned <- err }
	c = New(t.Context(), opts)
	c.Copy(src, dst)
	if err := c.Wait(); err != nil {
		t.Fatal(err)
	}
	for len(warned) > 0 {
		warnings += (<-warned).Error() + "\n"
	}
	return c, warnings
}

// A caseless directory takes names without regard to case.
type caseless struct{ dir }

func (d caseless) Lstat(ctx context.Context, name string) (fs.FileInfo, error) {
	return d.dir.Lstat(ctx, strings.ToLower(name))
}

func (d caseless) Rename(ctx context.Context, oldname, newname string) error {
	return d.dir.Rename(ctx, oldname, strings.ToLower(newname))
}

func (d caseless) openDir(ctx context.Context, name string, listed fs.DirEntry) (dir, error) {
	sub, err := d.dir.openDir(ctx, name, listed)
	return caseless{sub}, err
}

func TestNamesThatTheDestinationWouldMerge(t *testing.T) {
	t.Chdir(t.TempDir())
	shell(t, "mkdir src; echo 1 >src/name; echo 2 >src/NAME")
	if c, warnings := copyAll(t, Options{}, Local("src"), Local("exact")); c.Files.Load() != 2 || warnings != "" {
		t.Errorf("%d files: %s", c.Files.Load(), warnings)
	}
	dst := Local("folded")
	dst.dir = caseless{dst.dir}
	if c, warnings := copyAll(t, Options{}, Local("src"), dst); c.Files.Load() != 1 || c.Failed.Load() != 1 || !strings.Contains(warnings, "takes its name for that of") {
		t.Errorf("%d files: %s", c.Files.Load(), warnings)
	}
}

// An ownerless directory refuses to give a file away.
type ownerless struct{ dir }

func (ownerless) Lchown(context.Context, string, int, int) error { return fs.ErrPermission }

func TestRefusedOwnerGrantsNothingToAnother(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can make a file of another's")
	}
	t.Chdir(t.TempDir())
	shell(t, "touch src; chown 12:34 src; chmod 6774 src")
	dst := Local("dst")
	dst.dir = ownerless{dst.dir}
	c, warnings := copyAll(t, Options{Preserve: true, Privileged: true}, Local("src"), dst)
	if mode := shell(t, "stat -c %a dst"); mode != "744" || c.Failed.Load() != 1 || !strings.Contains(warnings, "owners of 1 file") {
		t.Errorf("mode %s, %d failures: %s", mode, c.Failed.Load(), warnings)
	}
}

// A listless directory refuses to copy an ACL.
type listless struct{ dir }

func (listless) CopyACL(context.Context, string, string) error { return fs.ErrPermission }

func TestRefusedACLGrantsNothingToTheGroup(t *testing.T) {
	t.Chdir(t.TempDir())
	shell(t, "echo new >src; echo old >dst; chmod 664 dst")
	dst := Local("dst")
	dst.dir = listless{dst.dir}
	_, warnings := copyAll(t, Options{}, Local("src"), dst)
	if got := shell(t, "echo $(stat -c %a dst; cat dst)"); got != "644 new" || !strings.Contains(warnings, "ACLs of 1 file") {
		t.Errorf("%s: %s", got, warnings)
	}
}

// An ACL would give its entry for the old file's group to the new file's, until the mode
// is set. No attempt shows as no warning, since this directory would refuse it.
func TestLostGroupGetsNoACL(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can make a file of another's")
	}
	t.Chdir(t.TempDir())
	shell(t, "echo new >src; echo old >dst; chown :34 dst; chmod 660 dst")
	dst := Local("dst")
	dst.dir = listless{ownerless{dst.dir}}
	_, warnings := copyAll(t, Options{}, Local("src"), dst)
	if got := shell(t, "echo $(stat -c %a dst; cat dst)"); got != "600 new" || strings.Contains(warnings, "ACLs") {
		t.Errorf("%s: %s", got, warnings)
	}
}

func TestExtendedAttributes(t *testing.T) {
	t.Chdir(t.TempDir())
	shell(t, "echo 1 >src; echo 2 >plain")
	if err := unix.Setxattr("src", "user.colour", []byte("blue"), 0); err != nil {
		t.Skip("the temporary directory has none:", err)
	}
	// The second copy replaces the first, which hands them down.
	for i, src := range []string{"src", "plain"} {
		_, warnings := copyAll(t, Options{Preserve: i == 0}, Local(src), Local("dst"))
		value := make([]byte, 4)
		if _, err := unix.Getxattr("dst", "user.colour", value); string(value) != "blue" || warnings != "" {
			t.Errorf("after %s: %q, %v: %s", src, value, err, warnings)
		}
	}
}

func TestMeasure(t *testing.T) {
	t.Chdir(t.TempDir())
	shell(t, "mkdir -p src/d; echo 1 >src/a; truncate -s 1M src/d/holes; echo 2 >src/x.tmp; ln -s a src/link")
	var opts Options
	if err := opts.Exclude.Add("*.tmp"); err != nil {
		t.Fatal(err)
	}
	measurer := New(t.Context(), opts)
	total := measurer.Measure(Local("src"))
	if err := measurer.Wait(); err != nil || total != 1<<20+2 {
		t.Errorf("the total is %d, %v", total, err)
	}
	if c, _ := copyAll(t, opts, Local("src"), Local("dst")); c.Bytes.Load()+c.Passed.Load() != total {
		t.Errorf("the progress ends at %d and %d", c.Bytes.Load(), c.Passed.Load())
	}
}

func TestPatterns(t *testing.T) {
	for _, tc := range []struct{ pattern, matches, spares string }{
		{"*.tmp", "x.tmp src/x.tmp src/d/.tmp", "src/x.tmp.gz"},
		{"cache/", "src/cache/ src/d/cache/", "src/cache"},
		{"/logs", "src/logs src/logs/", "logs src/d/logs"},
		{"./d/[!a]", "src/d/b", "src/d/a src/e/d/b"},
		{"**/d/f", "src/d/f src/e/d/f d/f", "src/f src/dd/f"},
	} {
		var ps Patterns
		if err := ps.Add(tc.pattern); err != nil {
			t.Fatal(err)
		}
		for want, paths := range map[bool]string{true: tc.matches, false: tc.spares} {
			for path := range strings.FieldsSeq(paths) {
				if name, isDir := strings.CutSuffix(path, "/"); ps.match(strings.Split(name, "/"), isDir) != want {
					t.Errorf("%s should match %s: %t", tc.pattern, path, want)
				}
			}
		}
	}
}

// A file that had no ACL must not get the one that its directory hands down.
func TestReplacedFileKeepsItsACL(t *testing.T) {
	t.Chdir(t.TempDir())
	shell(t, "echo new >src; touch listed plain")
	acl := []byte{2, 0, 0, 0} // The entries are the owner, the user 1001, the group, the mask and the others.
	for _, entry := range [][3]uint32{{1, 6}, {2, 6, 1001}, {4, 0}, {0x10, 6}, {0x20, 0}} {
		acl = binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(acl, entry[0]|entry[1]<<16), entry[2])
	}
	if err := errors.Join(unix.Setxattr("listed", "system.posix_acl_access", acl, 0), unix.Setxattr(".", "system.posix_acl_default", acl, 0)); err != nil {
		t.Skip("the temporary directory has no ACLs:", err)
	}
	describe := func(name string) string {
		value := make([]byte, len(acl))
		_, err := unix.Getxattr(name, "system.posix_acl_access", value)
		return fmt.Sprint(shell(t, "stat -c %a "+name), string(value), err)
	}
	for _, name := range []string{"listed", "plain"} {
		want := describe(name)
		if _, warnings := copyAll(t, Options{}, Local("src"), Local(name)); describe(name) != want || warnings != "" {
			t.Errorf("%s has %s, and had %s: %s", name, describe(name), want, warnings)
		}
	}

	// Another user may swap a directory for a link while the copy has it open.
	shell(t, "mkdir sub outside; mv listed sub; touch outside/listed outside/new sub/new; chmod 604 outside/new sub/new")
	sub, err := Local(".").dir.openDir(t.Context(), "sub", nil)
	if err != nil {
		t.Fatal(err)
	}
	defer sub.close()
	shell(t, "mv sub moved; ln -s outside sub")
	want := describe("outside/new")
	if err := sub.CopyACL(t.Context(), "listed", "new"); err != nil || describe("moved/new") != describe("moved/listed") || describe("outside/new") != want {
		t.Errorf("the file inside has %s, and the one outside %s: %v", describe("moved/new"), describe("outside/new"), err)
	}
}
