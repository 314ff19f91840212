package nfsd_test

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	proto "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// withoutDescriptors runs f while the process can open nothing.
func withoutDescriptors(t *testing.T, f func()) {
	var usual syscall.Rlimit
	must(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &usual))
	must(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 1, Max: usual.Max}))
	defer func() { must(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &usual)) }()
	f()
}

func TestCallsWorkOnceThereAreDescriptorsAgain(t *testing.T) {
	dir, _ := export(t, "file")
	p := connect(t, newServer(t, dir, trusting), "c").ready()
	top, file := p.mnt(proto.OK, "/"), p.at("file")
	calls := func(want uint32) {
		p.call3(want, proto.ProcMkdir, top, "dir", noAttrs)
		p.call3(want, proto.ProcSymlink, top, "link", noAttrs, "target")
		p.do(want, file, p.openOp("o", proto.ShareRead, 0)) // The first saves the list of clients.
	}
	withoutDescriptors(t, func() { calls(proto.ErrDelay) })
	calls(proto.OK)
}

func TestUnmountWhileTheStateDirectoryIsFull(t *testing.T) {
	dir, _ := export(t, "file")
	srv := newServer(t, dir, trusting)
	stays, leaves := connect(t, srv, "stays").ready(), connect(t, srv, "leaves").ready()
	file := stays.at("file")
	stays.open(proto.OK, file, "1", proto.ShareBoth, 0)
	leaves.do(proto.OK, file, xdr(proto.OpClose, 0, leaves.open(proto.OK, file, "o", proto.ShareRead, 0)))
	must(t, os.MkdirAll(filepath.Join(dir.Info().StateDir, "clients.json.new", "x"), 0o700)) // Saves now fail.
	leaves.alone(proto.OK, xdr(proto.OpDestroySession, leaves.session))
	leaves.alone(proto.OK, xdr(proto.OpDestroyClientID, leaves.id))
	stays.open(proto.OK, file, "2", proto.ShareRead, 0)
}

func TestOpensOfOneFileCountOnce(t *testing.T) {
	dir, path := export(t, "popular", "file")
	dir.KeepOpen(4)
	p := connect(t, newServer(t, dir, trusting), "c").ready()
	popular, file := p.at("popular"), p.at("file")
	for _, owner := range []string{"1", "2", "3", "4"} {
		p.open(proto.OK, popular, owner, proto.ShareRead, 0)
	}
	id := p.open(proto.OK, file, "o", proto.ShareBoth, 0)
	must(t, os.Remove(path+"/file"))
	p.do(proto.OK, file, readOp(id, 4))
}
