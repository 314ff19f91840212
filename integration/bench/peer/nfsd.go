//go:build !old

package main

import (
	"context"

	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
)

func init() { programs["nfsd"] = program{serve: serveNFSD} }

func serveNFSD(ctx context.Context) (string, error) {
	// The benchmark gives each server an empty /run.
	backend, err := nfsd.OpenDir(*dir, &nfsd.DirConfig{StateDir: "/run/nfsd-bench"})
	if err != nil {
		return "", err
	}
	server, err := nfsd.New(backend, &nfsd.Config{NoRootSquash: true})
	if err != nil {
		return "", err
	}
	return serveHandler(ctx, server)
}
