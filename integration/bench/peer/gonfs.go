package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"net"
	"slices"

	"github.com/go-git/go-billy/v5"
	"github.com/go-git/go-billy/v5/memfs"
	"github.com/go-git/go-billy/v5/util"
	gonfs "github.com/willscott/go-nfs"
	"github.com/willscott/go-nfs/helpers"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// oneFile makes every handle that of one file, so that a client need not mount.
type oneFile struct {
	gonfs.Handler
	fs billy.Filesystem
}

func (h oneFile) FromHandle([]byte) (billy.Filesystem, []string, error) {
	return h.fs, []string{"file"}, nil
}

// serveGoNFS has willscott/go-nfs serve a file of 1 MiB from memory.
func serveGoNFS(ctx context.Context) (string, error) {
	fs := memfs.New()
	if err := util.WriteFile(fs, "file", testprog.Pattern(1<<20), 0o666); err != nil {
		return "", err
	}
	l, err := listenStream(ctx)
	if err != nil {
		return "", err
	}
	go func() { log.Fatal(gonfs.Serve(l, oneFile{helpers.NewNullAuthHandler(fs), fs})) }()
	return l.Addr().String(), nil
}

func listenStream(ctx context.Context) (net.Listener, error) {
	if *transport == "tcp" {
		return net.Listen("tcp", listenAddr())
	}
	l, err := listenRDMA(ctx)
	if err != nil {
		return nil, err
	}
	return stream.Listen(l, &stream.Config{Binding: nfsbind.New(nil)}), nil
}

// An nfsCall is a GETATTR, a READ or a WRITE of version 3, at the start of the file.
type nfsCall struct{ xprt.Call }

func newNFSCall() load.Call {
	const handleWords = 4
	procedure, n := map[string]uint32{"getattr": 1, "read": 6, "write": 7}[*op], uint32(*size)
	words := append([]uint32{0, 0, 2, 100003, 3, procedure, 0, 0, 0, 0, 4 * handleWords}, make([]uint32, handleWords)...)
	c := &nfsCall{xprt.Call{MaxReply: 256}}
	switch *op {
	case "read":
		words = append(words, 0, 0, n)
		c.Sinks = [][]byte{make([]byte, n)}
	case "write":
		words = append(words, 0, 0, n, 0, n) // UNSTABLE
		c.Payloads = []xprt.Payload{{Position: 4 * len(words), Data: slices.Clone(testprog.Pattern(*size))}}
	}
	c.Msg, _ = binary.Append(nil, binary.BigEndian, words) // A slice of numbers cannot fail.
	return c
}

func (c *nfsCall) Prepare(xid uint32) *xprt.Call {
	binary.BigEndian.PutUint32(c.Msg, xid)
	return &c.Call
}

func (c *nfsCall) Check(reply *xprt.Reply) error {
	// After the XID and the type, all is zero up to NFS's status.
	if len(reply.Msg) < 28 || [20]byte(reply.Msg[8:]) != [20]byte{} {
		return fmt.Errorf("the call failed: %.64x", reply.Msg)
	}
	if *op == "read" && len(reply.Msg)+len(reply.Placed[0]) < *size {
		return io.ErrUnexpectedEOF
	}
	return nil
}

func prepareGoNFS(ctx context.Context, addr string, cfg *load.Config) (load.Client, error) {
	cfg.NewCall = newNFSCall
	return dial(ctx, addr)
}

// serveRelay joins one connection to the server. On Linux io.Copy moves the bytes
// by splice, so they never enter this process.
func serveRelay(context.Context) (string, error) {
	server, err := net.Dial("tcp", *to)
	if err != nil {
		return "", err
	}
	l, err := net.Listen("tcp", listenAddr())
	if err != nil {
		return "", err
	}
	go func() { // The client reports whatever fails here.
		if client, err := l.Accept(); err == nil {
			go func() { _, _ = io.Copy(server, client) }()
			_, _ = io.Copy(client, server)
		}
	}()
	return l.Addr().String(), nil
}
