//go:build lab

package mount_test

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/lab"
)

// The client runs on the guest's device, so Linux's wire is between the two examples.
func TestNativeAndTypedExamples(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		file, data := filepath.Join(lab.TempDir(t), "blob"), make([]byte, 3<<20+5)
		_, _ = rand.Read(data)
		if err := os.WriteFile(file, data, 0o644); err != nil {
			t.Fatal(err)
		}
		server := lab.Start(t, lab.Build(t, "examples/native"), "-provider", g.Provider, "-listen", g.Host, file)
		server.WaitFor(t, "serving")
		client := g.Install(t, lab.BuildIBV(t, "examples/typed"))
		if got, want := g.Run(t, "%s -provider ibv %s | sha256sum", client, g.Host), fmt.Sprintf("%x  -", sha256.Sum256(data)); got != want {
			t.Errorf("the guest's checksum is %s, want %s", got, want)
		}
		server.Signal(t, syscall.SIGINT)
		server.Success(t)
	})
}
