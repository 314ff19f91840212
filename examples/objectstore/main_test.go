package main

import (
	"testing"

	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
	"github.com/xprtrdma/xprtrdma/xprt/nfsd/nfsdtest"
)

func TestBucket(t *testing.T) {
	nfsdtest.Run(t, nfsdtest.Target{
		New:   func(*testing.T) nfsd.Backend { return newBucket() },
		Lacks: []string{"Directories", "Rename", "HardLinks", "Symlinks", "Modes", "Times"},
	})
}
