package demo

import (
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
)

// readBackFiles fills a temporary directory, serves it by NFS, and compares what a
// client reads with what is there.
func readBackFiles(ctx context.Context, e *cli.Env) error {
	const smallFiles = 100
	dir, err := os.MkdirTemp("", "rpcping-demo-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	want := map[string][]byte{"large": testprog.Pattern(8 << 20)}
	for i := range smallFiles {
		want[fmt.Sprint("small-", i)] = want["large"][i:][:4096]
	}
	for name, data := range want {
		if err := os.WriteFile(filepath.Join(dir, name), data, 0o644); err != nil {
			return err
		}
	}

	server, err := nfsd.New(nfsd.FS(os.DirFS(dir)), nil)
	if err != nil {
		return err
	}
	defer server.Close()
	pair, err := startDemoPair(ctx, e, server, xprt.Telemetry{})
	if err != nil {
		return err
	}
	defer pair.close()
	mount, err := nfs.Mount(ctx, "nfs://"+pair.addr+"/", &nfs.Config{Version: "4.1", Conn: pair.client, Provider: e.Provider, Timeout: e.Timeout})
	if err != nil {
		return err
	}
	defer mount.Close()

	start, total := time.Now(), 0
	listed, err := fs.ReadDir(mount.FS(ctx), ".")
	if err != nil {
		return err
	}
	if len(listed) != len(want) {
		return fmt.Errorf("the server lists %d of %d files", len(listed), len(want))
	}
	for _, entry := range listed {
		data, err := mount.ReadFile(ctx, entry.Name())
		if err != nil {
			return err
		}
		if !bytes.Equal(data, want[entry.Name()]) {
			return fmt.Errorf("%s came back changed", entry.Name())
		}
		total += len(data)
	}
	e.Printf("\nThen a directory, served by NFS %s and read back: %s, %s, in %s.\nTo serve one of yours: rpcping nfs serve DIR\n",
		mount.Version(), units.Plural(len(listed), "file"), units.Bytes(float64(total)), units.Duration(time.Since(start)))
	return nil
}
