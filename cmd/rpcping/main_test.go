package main

import (
	"bytes"
	"context"
	"io"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
)

func TestMain(m *testing.M) {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "OTEL_") {
			os.Unsetenv(name)
		}
	}
	goleak.VerifyTestMain(m)
}

// slow marks a test that waits out a timeout or moves much data.
func slow(t *testing.T) {
	if testing.Short() {
		t.Skip("slow")
	}
}

// An outcome is what a run of rpcping left behind.
type outcome struct {
	status         int
	stdout, stderr string
}

// rpcping runs the program in this process.
func rpcping(t *testing.T, args ...string) outcome {
	t.Helper()
	return rpcpingContext(t.Context(), args...)
}

func rpcpingContext(ctx context.Context, args ...string) outcome {
	var stdout bytes.Buffer
	var stderr transcript
	status := run(ctx, args, &stdout, &stderr)
	return outcome{status, stdout.String(), stderr.waitFor("")}
}

// want checks the status, and that the stream which it calls for has each of parts.
func (o outcome) want(t *testing.T, status int, parts ...string) {
	t.Helper()
	text := o.stderr
	if status == cli.ExitOK {
		text = o.stdout
	}
	ok := o.status == status && (o.stderr == "") == (status == cli.ExitOK) && !strings.Contains(o.stdout+o.stderr, "\x1b")
	for _, part := range parts {
		ok = ok && strings.Contains(text, part)
	}
	if !ok {
		t.Errorf("want status %d and %q; got status %d\nstdout: %s\nstderr: %s", status, parts, o.status, o.stdout, o.stderr)
	}
}

// No row may get as far as dialling.
func TestBadUsage(t *testing.T) {
	for line, want := range map[string]string{
		"":                                       "give an address to ping, or a command: demo, ",
		"-c 1":                                   "give an address",
		"bnech 127.0.0.1":                        `unknown command "bnech"; did you mean bench?`,
		"127.0.0.1 extra":                        `unexpected argument "extra"`,
		"127.0.0.1:port":                         "is not a number",
		"-c":                                     "-c needs a value",
		"--trace --json":                         "--trace needs a value",
		"-c 0":                                   "at least 1",
		"-c-1":                                   "at least 1",
		"-provider roce":                         "takes two dashes",
		"bench --conn 4":                         "unknown flag --conn; did you mean --conns",
		"-x":                                     "unknown flag -x",
		"---x":                                   "is not a flag",
		"completion csh":                         "bash, zsh or fish",
		"-c=five":                                "not a whole number",
		"-i -1":                                  "at least 0s",
		"--timeout 0":                            "at least",
		"--provder roce":                         "did you mean --provider?",
		"--provider rdma":                        "one of auto, roce, iwarp, ",
		"--prog nsf":                             "or one of nfs, ",
		"--source host":                          "not an IP address",
		"--json=perhaps":                         "takes no value",
		"--inline-size 1500":                     "multiple of 1024",
		"--inline-size 1g":                       "at most 256 KiB",
		"serve --json":                           "Try 'rpcping serve --help'",
		"--provider roce nfs":                    "missing put, get, ls",
		"nfs copy a b":                           "takes put, get, ls",
		"nfs ls -r [::1]:/e":                     "--recursive is not for ls",
		"nfs put a - [::1]:/e/":                  "only one source",
		"nfs rm [::1]:/a 127.0.0.1:/b":           "differ in their server",
		"nfs put --exclude [ a [::1]:/e":         "not a pattern",
		"nfs ls nfs://[::1]/e?vers=2":            "vers",
		"nfs put a":                              "missing ADDR:/EXPORT/NAME",
		"nfs put a b":                            "write HOST:/EXPORT/NAME",
		"nfs put 127.0.0.1:/e/f a":               "wrong way round",
		"nfs get a 127.0.0.1:/e/f":               "wrong way round",
		"nfs get 127.0.0.1:/e/ a":                "names a directory",
		"nfs get --json [::1]:/e/f -":            "both use standard output",
		"nfs put a [::1]:/f --trace a":           "--trace would overwrite a",
		"--tls --provider roce [::1]":            "TLS",
		"--tls-ca= [::1]":                        "--tls-ca names no file",
		"serve --tls-key k":                      "need --tls-cert",
		"--sec krb4":                             "krb5p",
		"bench [::1] --sec krb5 --async":         "does not go with Kerberos",
		"nfs ls --tls nfs://[::1]/?xprtsec=none": "ask for TLS",
		"doctor a b":                             "unexpected argument",
		"--\x1b[2J":                              `unknown flag --\x1b[2J`,
	} {
		res := rpcping(t, strings.Fields(line)...)
		if res.want(t, cli.ExitUsage, want); res.stdout != "" {
			t.Errorf("%q printed %q", line, res.stdout)
		}
	}
}

func TestBadUsageSparesTheTraceFile(t *testing.T) {
	t.Chdir(t.TempDir())
	writeFile(t, "precious", []byte("data"))
	for _, name := range []string{"precious", "new"} {
		rpcping(t, "nfs", "put", "--trace", name, "127.0.0.1:/export/f").want(t, cli.ExitUsage, "missing")
	}
	wantFiles(t, map[string][]byte{"precious": []byte("data")})
}

// helpPages returns what --help prints, by the words that name each command.
func helpPages(t *testing.T) map[string]string {
	pages := map[string]string{"": rpcping(t, "--help").stdout}
	var add func(parent string, commands []*cli.Command)
	add = func(parent string, commands []*cli.Command) {
		for _, c := range commands {
			name := parent + c.Name
			pages[name] = rpcping(t, strings.Fields(name+" --help")...).stdout
			add(name+" ", c.Subcommands)
		}
	}
	add("", commands)
	return pages
}

func TestHelp(t *testing.T) {
	for name, page := range helpPages(t) {
		res := rpcping(t, strings.Fields("help "+name)...)
		if res.want(t, cli.ExitOK, "Usage:\n  rpcping "+name, "Examples:"); res.stdout != page {
			t.Errorf("'%s --help' gives %s", name, page)
		}
		for line := range strings.Lines(page) {
			if utf8.RuneCountInString(line) > 81 && !strings.HasPrefix(line, "  rpcping") {
				t.Errorf("%s: too wide: %s", name, line)
			}
		}
	}
	for _, c := range commands {
		rpcping(t, "-h").want(t, cli.ExitOK, "\n  "+c.Name+" ")
	}
	for _, line := range []string{"--version", "version", "bench -V"} {
		rpcping(t, strings.Fields(line)...).want(t, cli.ExitOK, "rpcping ", "(xprtrdma, go1.")
	}
}

func TestManualNamesOnlyRealFlags(t *testing.T) {
	help := strings.Join(slices.Collect(maps.Values(helpPages(t))), "") + "--help --version "
	for _, page := range []string{"rpcping.md", "bridge.md"} {
		manual, err := os.ReadFile("../../docs/" + page)
		if err != nil {
			t.Fatal(err)
		}
		for _, m := range regexp.MustCompile("`(--[a-z-]+)").FindAllStringSubmatch(string(manual), -1) {
			if !strings.Contains(help, m[1]+" ") {
				t.Errorf("docs/%s names %s, which no command has", page, m[1])
			}
		}
	}
}

func TestLostOutputFails(t *testing.T) {
	r, w := io.Pipe()
	r.Close()
	var stderr bytes.Buffer
	if status := run(t.Context(), []string{"--help"}, w, &stderr); status != cli.ExitFailed || !strings.Contains(stderr.String(), "cannot write the output") {
		t.Errorf("status %d, %q", status, &stderr)
	}
}

func TestCompletion(t *testing.T) {
	for _, shell := range []string{"bash", "zsh", "fish"} {
		rpcping(t, "completion", shell).want(t, cli.ExitOK, shell+" completion", "rpcping")
	}
	for line, want := range map[string]string{
		"br":                "bridge\t",
		"bridge --al":       "--allow\t",
		"bench --provider ": "iwarp\n",
		"nfs ":              "put\n",
	} {
		res := rpcping(t, strings.Split(cobra.ShellCompRequestCmd+" "+line, " ")...)
		if !strings.Contains(res.stdout, want) {
			t.Errorf("%q: %+v; want %q", line, res, want)
		}
	}
}
