//go:build lab

package knfsd_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/willscott/go-nfs-client/nfs"
	"github.com/willscott/go-nfs-client/nfs/rpc"

	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

// A session makes single NFSv3 calls from this process, so that a test chooses their chunks.
type session struct {
	*xprt.Client
	nfs  *oncrpc.Client
	xids []uint32 // of the calls so far
}

func (c *client) dial(t *testing.T, cfg *xprt.Config) *session {
	t.Helper()
	p, err := provider.New(c.provider, &provider.Config{CRC: c.crc})
	if err != nil {
		t.Fatal(err)
	}
	s := &session{}
	if s.Client, err = xprt.Dial(t.Context(), p, c.Addr, cfg); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = s.Close() })
	s.nfs = oncrpc.NewClient(s, 100003, 3, &oncrpc.Config{Cred: &oncrpc.AuthSys{Machine: "lab"}, Timeout: time.Minute})
	return s
}

func (s *session) NextXID() uint32 {
	s.xids = append(s.xids, s.Client.NextXID())
	return s.xids[len(s.xids)-1]
}

// handle returns the file handle of a path in c.dir, got over TCP by another project's client.
func (c *client) handle(t *testing.T, path string) []byte {
	t.Helper()
	m := lab.Redial(t, func() (*nfs.Mount, error) { return nfs.DialMount(c.Addr, 0) })
	defer m.Close()
	target := lab.Redial(t, func() (*nfs.Target, error) { return m.Mount("/export", rpc.NewAuthUnix("lab", 0, 0).Auth()) })
	defer target.Close()
	_, handle, err := target.Lookup(strings.TrimPrefix(c.dir, "/export/") + "/" + path)
	if err != nil {
		t.Fatal(err)
	}
	return handle
}

// The procedures and types are from RFC 1813.
const (
	procRead        = 6
	procWrite       = 7
	procReaddirplus = 17
)

type attributes struct {
	Value *[21]uint32 `xdr:"optional"`
}

// A result has OK unless Status is an error.
type result[T any] struct {
	Status uint32 `xdr:"union"`
	OK     T      `xdr:"unioncase=0"`
}

func call[T any](ctx context.Context, s *session, c oncrpc.Call) (T, error) {
	var res result[T]
	c.Result = &res
	err := s.nfs.Do(ctx, &c)
	if err == nil && res.Status != 0 {
		err = nfs.NFS3Error(res.Status)
	}
	return res.OK, err
}

func (s *session) read(ctx context.Context, file []byte, offset int, sink []byte) ([]byte, error) {
	type args struct {
		File   []byte
		Offset uint64
		Count  uint32
	}
	res, err := call[struct {
		Attributes attributes
		Count      uint32
		EOF        bool
		Data       oncrpc.Payload
	}](ctx, s, oncrpc.Call{Procedure: procRead, Args: &args{file, uint64(offset), uint32(len(sink))}, Sinks: [][]byte{sink}})
	return res.Data, err
}

// write sends data as an item that may be placed directly if it is an
// oncrpc.Payload, and as part of the message if it is a []byte.
func write[Data ~[]byte](t *testing.T, s *session, file []byte, offset int, data Data, maxResult int) {
	t.Helper()
	type args struct {
		File          []byte
		Offset        uint64
		Count, Stable uint32
		Data          Data
	}
	res, err := call[struct {
		Before *[6]uint32 `xdr:"optional"`
		After  attributes
		Count  uint32
		Stable uint32
		Verf   [8]byte
	}](t.Context(), s, oncrpc.Call{Procedure: procWrite, Args: &args{file, uint64(offset), uint32(len(data)), 2, data}, MaxResult: maxResult})
	if err != nil || int(res.Count) != len(data) {
		t.Fatalf("WRITE of %d bytes wrote %d: %v", len(data), res.Count, err)
	}
}

type entry struct {
	FileID     uint64
	Name       string
	Cookie     uint64
	Attributes attributes
	Handle     *[]byte `xdr:"optional"`
	Next       *entry  `xdr:"optional"`
}

// list returns the names that one READDIRPLUS gives.
func (s *session) list(t *testing.T, dir []byte) (names []string) {
	t.Helper()
	const room = 256 << 10
	type args struct {
		Dir                []byte
		Cookie, Verf       uint64
		DirCount, MaxCount uint32
	}
	res, err := call[struct {
		Attributes attributes
		Verf       uint64
		First      *entry `xdr:"optional"`
		EOF        bool
	}](t.Context(), s, oncrpc.Call{Procedure: procReaddirplus, Args: &args{Dir: dir, DirCount: room, MaxCount: room}, MaxResult: room + 4})
	if err != nil {
		t.Fatal(err)
	}
	for e := res.First; e != nil; e = e.Next {
		names = append(names, e.Name)
	}
	return names
}
