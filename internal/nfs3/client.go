// Package nfs3 is as much of an NFS version 3 client (RFC 1813) as rpcping and
// the tests need: single operations, whole-file copies, and MOUNT over TCP.
package nfs3

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

const (
	// maxResult bounds the results that have no data or entries. With the
	// longest RPC header it still fits the least inline threshold.
	maxResult = 512

	jukeboxPause = 100 * time.Millisecond
)

// A Client makes NFS calls. It is safe for concurrent use.
type Client struct {
	rpc     *oncrpc.Client
	timeout time.Duration
}

// NewClient returns a client that calls over t. cred may be nil. timeout
// bounds each call, unless it is zero.
func NewClient(t oncrpc.RoundTripper, cred *oncrpc.AuthSys, timeout time.Duration) *Client {
	return &Client{oncrpc.NewClient(t, Program, Version, &oncrpc.Config{Cred: cred, MaxResult: maxResult, Timeout: timeout}), timeout}
}

// do makes a call, again for as long as the server asks for that.
func do[T any](ctx context.Context, c *Client, call oncrpc.Call) (T, error) {
	var result Result[T]
	call.Result = &result
	for start := time.Now(); ; {
		if err := c.rpc.Do(ctx, &call); err != nil || result.Status == 0 {
			return result.OK, err
		}
		if result.Status != ErrJukebox || c.timeout > 0 && time.Since(start) > c.timeout {
			return result.OK, result.Status
		}
		select {
		case <-time.After(jukeboxPause):
		case <-ctx.Done():
			return result.OK, ctx.Err()
		}
	}
}

// GetAttr returns a file's attributes.
func (c *Client) GetAttr(ctx context.Context, file Handle) (Attr, error) {
	return do[Attr](ctx, c, oncrpc.Call{Procedure: ProcGetAttr, Args: file})
}

// FSInfo returns the limits of the file system that holds file.
func (c *Client) FSInfo(ctx context.Context, file Handle) (FSInfo, error) {
	return do[FSInfo](ctx, c, oncrpc.Call{Procedure: ProcFSInfo, Args: file})
}

// Lookup finds a name in a directory.
func (c *Client) Lookup(ctx context.Context, dir Handle, name string) (Handle, error) {
	r, err := do[LookupOK](ctx, c, oncrpc.Call{Procedure: ProcLookup, Args: DirOp{dir, name}})
	return r.File, err
}

// Create makes an empty regular file, or empties the one that is there.
func (c *Client) Create(ctx context.Context, dir Handle, name string, mode uint32) (Handle, error) {
	var zero uint64
	r, err := do[CreateOK](ctx, c, oncrpc.Call{Procedure: ProcCreate, Args: CreateArgs{DirOp: DirOp{dir, name}, Attr: NewAttr{Mode: &mode, Size: &zero}}})
	if err != nil {
		return nil, err
	}
	var file Handle
	if r.File != nil {
		file = *r.File
	} else if file, err = c.Lookup(ctx, dir, name); err != nil {
		return nil, err
	}

	// A server may say yes to a name that exists, and leave it as it was.
	attr, err := c.StatRegular(ctx, file)
	if err == nil && attr.Size != 0 {
		_, err = do[Change](ctx, c, oncrpc.Call{Procedure: ProcSetAttr, Args: SetAttrArgs{File: file, Attr: NewAttr{Size: &zero}}})
	}
	return file, err
}

// StatRegular is GetAttr for a file that must be a regular one.
func (c *Client) StatRegular(ctx context.Context, file Handle) (Attr, error) {
	attr, err := c.GetAttr(ctx, file)
	switch {
	case err != nil || attr.Type == Regular:
	case attr.Type == Directory:
		err = errors.New("is a directory")
	case attr.Type == Symlink:
		err = errors.New("is a symbolic link; name its target")
	default:
		err = errors.New("is not a regular file")
	}
	return attr, err
}

// Remove deletes a name.
func (c *Client) Remove(ctx context.Context, dir Handle, name string) error {
	_, err := do[Change](ctx, c, oncrpc.Call{Procedure: ProcRemove, Args: DirOp{dir, name}})
	return err
}

// Symlink makes a symbolic link. The target stays in the message, so a long
// one makes a long call, in a position-zero Read chunk.
func (c *Client) Symlink(ctx context.Context, dir Handle, name, target string) error {
	_, err := do[CreateOK](ctx, c, oncrpc.Call{Procedure: ProcSymlink, Args: SymlinkArgs{DirOp: DirOp{dir, name}, Target: target}})
	return err
}

// Read makes one READ into buf, which it may fill only in part.
func (c *Client) Read(ctx context.Context, file Handle, offset uint64, buf []byte) (n int, eof bool, err error) {
	r, err := do[ReadOK](ctx, c, oncrpc.Call{Procedure: ProcRead, Args: Range{file, offset, uint32(len(buf))}, Sinks: [][]byte{buf[:len(buf):len(buf)]}})
	if err == nil && int64(r.Count) != int64(len(r.Data)) {
		return 0, false, fmt.Errorf("the server's READ counts %d bytes and has %d", r.Count, len(r.Data))
	}
	return len(r.Data), r.EOF, err
}

// Write makes one WRITE, which may take only a part of data.
func (c *Client) Write(ctx context.Context, file Handle, offset uint64, data []byte, how Stability) (WriteOK, error) {
	r, err := do[WriteOK](ctx, c, oncrpc.Call{Procedure: ProcWrite, Args: WriteArgs{Range{file, offset, uint32(len(data))}, how, data}})
	if err == nil && int64(r.Count) > int64(len(data)) {
		err = fmt.Errorf("the server claims to have written %d bytes of %d", r.Count, len(data))
	}
	return r, err
}

// Commit makes the whole file stable. That covers the WRITEs that returned the
// same verifier.
func (c *Client) Commit(ctx context.Context, file Handle) (Verifier, error) {
	r, err := do[CommitOK](ctx, c, oncrpc.Call{Procedure: ProcCommit, Args: Range{File: file}})
	return r.Verifier, err
}

// ReadDirPlus lists a whole directory, in replies of up to size bytes.
func (c *Client) ReadDirPlus(ctx context.Context, dir Handle, size int) ([]*Entry, error) {
	var entries []*Entry
	args := ReadDirPlusArgs{Dir: dir, DirCount: uint32(size), MaxCount: uint32(size)}
	for {
		r, err := do[ReadDirPlusOK](ctx, c, oncrpc.Call{Procedure: ProcReadDirPlus, Args: args, MaxResult: size + maxResult})
		if err != nil {
			return nil, err
		}
		from := args.Cookie
		for e := r.First; e != nil; e = e.Next {
			entries, args.Cookie = append(entries, e), e.Cookie
		}
		if r.EOF {
			return entries, nil
		}
		if args.Verifier = r.Verifier; args.Cookie == from {
			return nil, errors.New("the server's READDIRPLUS makes no progress")
		}
	}
}
