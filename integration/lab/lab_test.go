//go:build lab

package lab_test

import (
	"net"
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/lab"
)

// The other packages exercise the guests. These tests boot none.
func TestMain(m *testing.M) { lab.Main(m) }

func TestNamespaceIsPrivate(t *testing.T) {
	links, err := net.Interfaces()
	if err != nil {
		t.Fatal(err)
	}
	for _, link := range links {
		if link.Flags&net.FlagUp != 0 && link.Name != "lo" {
			t.Errorf("the tests can reach %s", link.Name)
		}
	}
}

func TestProgramsHaveNoPrivilege(t *testing.T) {
	status := lab.Run(t, "cat", "/proc/self/status")
	for _, want := range []string{"Uid:\t65534\t65534", "CapEff:\t0000000000000000"} {
		if !strings.Contains(status, want) {
			t.Errorf("no %q in\n%s", want, status)
		}
	}
}

func TestQuote(t *testing.T) {
	words := []string{"it's", `"$HOME" \ *`, "", "a\nb", "end"}
	p := lab.Start(t, "sh", "-c", "printf '%s|' "+lab.Quote(words...)+"; exit 3")
	if got, status := p.Wait(t); got != strings.Join(words, "|")+"|" || status != 3 {
		t.Errorf("got %q and status %d", got, status)
	}
}
