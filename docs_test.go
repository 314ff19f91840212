package xprtrdma

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func pages(t *testing.T) map[string]string {
	t.Helper()
	paths, _ := filepath.Glob("docs/*.md") // fails only on a bad pattern
	texts := map[string]string{}
	for _, path := range append(paths, "README.md", "CONTRIBUTING.md") {
		texts[path] = read(t, path)
	}
	return texts
}

func read(t *testing.T, path string) string {
	t.Helper()
	b, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return strings.ReplaceAll(string(b), "\r\n", "\n")
}

// leftOut reports whether the tests run from a module zip, and path is in one
// of the other modules, which such a zip leaves out.
func leftOut(path string) bool {
	_, err := os.Stat("integration")
	return err != nil && regexp.MustCompile(`^(integration|examples/(gonfs|generated))`).MatchString(filepath.ToSlash(path))
}

// Each Go block is an excerpt of a file that is compiled: its lines stand
// there in the same order.
func TestCodeInDocsIsCompiled(t *testing.T) {
	block := regexp.MustCompile("(?s)(?:<!-- from: (\\S+) -->\n+)?```go\n(.*?)```")
	for page, text := range pages(t) {
		for _, m := range block.FindAllStringSubmatch(text, -1) {
			if m[1] == "" {
				t.Errorf("%s: this block does not say where it is from:\n%s", page, m[2])
				continue
			}
			if leftOut(m[1]) {
				continue
			}
			source := strings.Split(read(t, m[1]), "\n")
			for line := range strings.Lines(m[2]) {
				want := strings.Fields(line)
				if len(want) == 0 {
					continue
				}
				i := slices.IndexFunc(source, func(s string) bool { return slices.Equal(strings.Fields(s), want) })
				if i < 0 {
					t.Errorf("%s: %s lacks the line %q", page, m[1], strings.TrimSpace(line))
					break
				}
				source = source[i+1:]
			}
		}
	}
}

func TestLinksInDocs(t *testing.T) {
	link := regexp.MustCompile(`\]\(([^)#:]*)(?:#([^)]*))?\)`)
	for page, text := range pages(t) {
		for _, m := range link.FindAllStringSubmatch(prose(text), -1) {
			target := page
			if m[1] != "" {
				target = filepath.Join(filepath.Dir(page), m[1])
			}
			if leftOut(target) {
				continue
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s: %v", page, err)
			} else if m[2] != "" && !slices.Contains(anchors(read(t, target)), m[2]) {
				t.Errorf("%s: %s has no heading %q", page, target, m[2])
			}
		}
	}
}

// prose returns a page without its code blocks.
func prose(text string) string {
	return regexp.MustCompile("(?s)```.*?```").ReplaceAllString(text, "")
}

// anchors returns the names that GitHub gives to a page's headings.
func anchors(text string) (names []string) {
	punctuation := regexp.MustCompile(`[^\w -]`)
	for _, m := range regexp.MustCompile(`(?m)^#+ (.*)`).FindAllStringSubmatch(prose(text), -1) {
		names = append(names, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(m[1]), ""), " ", "-"))
	}
	return names
}

func TestTablesInDocs(t *testing.T) {
	table := regexp.MustCompile(`(?m)(?:^\|.*\n)+`)
	bars := func(row string) int { return strings.Count(row, "|") - strings.Count(row, `\|`) }
	for page, text := range pages(t) {
		for _, rows := range table.FindAllString(prose(text), -1) {
			heading, _, _ := strings.Cut(rows, "\n")
			for row := range strings.Lines(rows) {
				if bars(row) != bars(heading) {
					t.Errorf("%s: this row does not have its table's columns: %s", page, row)
				}
			}
		}
	}
}

// goList returns the words that go list prints.
func goList(t *testing.T, args ...string) []string {
	t.Helper()
	out, err := exec.Command("go", append([]string{"list"}, args...)...).Output()
	if err != nil {
		t.Fatal(err)
	}
	return strings.Fields(string(out))
}

// A program that embeds the library links no telemetry SDK, gRPC or CLI library,
// and no Kerberos library, unless it imports one of the leaf packages that are for them.
func TestLibraryDependencies(t *testing.T) {
	packages := goList(t, "./xprt/...", "./verbs/...", "./trace", "./rpcrdma", "./frwr")
	packages = slices.DeleteFunc(packages, regexp.MustCompile(`/xprt/(gss/krb5|durations)$`).MatchString)
	modules := goList(t, append([]string{"-deps", "-f", "{{with .Module}}{{.Path}}{{end}}"}, packages...)...)
	allowed := regexp.MustCompile(`^(github.com/(xprtrdma/xprtrdma|rasky/go-xdr)|golang.org/x/\w+|go.opentelemetry.io/otel(/trace|/metric|/log)?)$`)
	// The OpenTelemetry API itself needs these.
	needed := []string{"github.com/go-logr/logr", "github.com/go-logr/stdr", "github.com/cespare/xxhash/v2", "go.opentelemetry.io/auto/sdk"}
	for _, module := range slices.Compact(slices.Sorted(slices.Values(modules))) {
		if !allowed.MatchString(module) && !slices.Contains(needed, module) {
			t.Errorf("the library depends on %s", module)
		}
	}
}
