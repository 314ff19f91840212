package nfs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"strings"
	"sync/atomic"
	"syscall"

	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

const (
	// xattrPrefix is Linux's name for the one kind of extended attribute that NFS has.
	xattrPrefix = "user."

	// maxXattr is Linux's limit on a value, and on the list of a file's names.
	maxXattr = 64 << 10
)

var errNo42 = fmt.Errorf("this needs NFS version 4.2: %w", statusNotSupp)

// A sibling is a second client ID, of version 4.2, that a mount of 4.1 makes when it
// first needs an operation of that version. A session has only one minor version
// (RFC 8178, section 8), and so a mount that needs none stays plain 4.1.
type sibling struct {
	making chan struct{} // has room for the one caller that makes it
	made   atomic.Pointer[v4]
	lacked atomic.Bool
}

func (s *sibling) close(ctx context.Context) {
	if c := s.made.Load(); c != nil {
		c.close(ctx)
	}
}

// v42 returns a client of version 4.2.
func (fsys *FS) v42(ctx context.Context) (*v4, error) {
	c := fsys.v4
	switch {
	case c == nil:
		return nil, errNo42
	case c.minor == 2:
		return c, nil
	}
	s := &c.sibling
	select {
	case s.making <- struct{}{}:
		defer func() { <-s.making }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if s.made.Load() == nil && !s.lacked.Load() {
		made, err := newV4(ctx, c.caller, 2, *c.cred.Load())
		switch {
		case err == nil:
			made.keepLease(c.lease)
			s.made.Store(made)
		case statusOf(err) == nfsproto.ErrMinorVersMismatch:
			s.lacked.Store(true)
		default:
			return nil, err
		}
	}
	if s.lacked.Load() {
		return nil, errNo42
	}
	return s.made.Load(), nil
}

// in42 runs operations of version 4.2 on the file. The sibling opens it for itself,
// since Ganesha answers a SEEK that has the anonymous state ID with zeros.
func (f *file) in42(ctx context.Context, run func(*v4, fileRef) error) error {
	c, err := f.fsys.v42(ctx)
	switch {
	case err != nil:
		return err
	case f.isDir:
		return statusIsDir
	case c == f.fsys.v4:
		return run(c, f.fileRef)
	}
	o, err := c.openBelow(ctx, f.handle, nil, false, opening{access: f.state.access})
	if err != nil {
		return err
	}
	defer c.release(o.state)
	return run(c, o.fileRef)
}

// xattr runs an operation of RFC 8276 on a file. attr, unless it is nil, is the name
// of the attribute, which is given to run as the protocol has it.
func (root *Root) xattr(ctx context.Context, method, name string, attr *string, run func(ctx context.Context, c *v4, h handle, key string) error) error {
	return root.do(ctx, method, name, func(ctx context.Context) error {
		var key string
		if attr != nil {
			var ok bool
			if key, ok = strings.CutPrefix(*attr, xattrPrefix); !ok || key == "" {
				return fmt.Errorf("NFS has only the extended attributes whose names start with %q: %w", xattrPrefix, statusNotSupp)
			}
		}
		c, err := root.fsys.v42(ctx)
		if err != nil {
			return err
		}
		p, err := root.resolve(ctx, name, follow|forChange)
		if err == nil {
			err = run(ctx, c, p.handle, key)
		}
		if statusOf(err) == nfsproto.ErrOpIllegal { // The server is older than that RFC.
			return errNo42
		}
		return err
	})
}

// GetXattr returns the value of an extended attribute, or [ErrNoXattr].
//
// Extended attributes are named as on Linux, and NFS has only those that start with
// "user.". They need a mount of version 4 and a server that has 4.2, or else the error
// matches [errors.ErrUnsupported]. Each of these methods follows a symbolic link.
func (root *Root) GetXattr(ctx context.Context, name, attr string) (value []byte, err error) {
	err = root.xattr(ctx, "GetXattr", name, &attr, func(ctx context.Context, c *v4, h handle, key string) error {
		r := c.begin(h, nfsproto.OpGetXattr)
		defer r.free()
		r.args.String(key)
		r.call.MaxReply += maxXattr
		if err := c.do(ctx, r, nfsproto.OpGetXattr); err != nil {
			return err
		}
		value = bytes.Clone(r.res.Opaque(maxXattr))
		return r.err()
	})
	return value, err
}

// SetXattr makes or replaces an extended attribute. See [Root.GetXattr].
func (root *Root) SetXattr(ctx context.Context, name, attr string, value []byte) error {
	return root.xattr(ctx, "SetXattr", name, &attr, func(ctx context.Context, c *v4, h handle, key string) error {
		if len(value) > maxXattr {
			return Status(nfsproto.ErrXattrTooBig)
		}
		r := c.begin(h, nfsproto.OpSetXattr)
		defer r.free()
		r.onlyOnce(fileScope(h))
		r.args.Word(nfsproto.XattrEither)
		r.args.String(key)
		r.args.Opaque(value)
		return c.do(ctx, r, nfsproto.OpSetXattr)
	})
}

// RemoveXattr removes an extended attribute. See [Root.GetXattr].
func (root *Root) RemoveXattr(ctx context.Context, name, attr string) error {
	return root.xattr(ctx, "RemoveXattr", name, &attr, func(ctx context.Context, c *v4, h handle, key string) error {
		r := c.begin(h, nfsproto.OpRemoveXattr)
		defer r.free()
		r.onlyOnce(fileScope(h))
		r.args.String(key)
		return c.do(ctx, r, nfsproto.OpRemoveXattr)
	})
}

// ListXattrs returns the names of a file's extended attributes. See [Root.GetXattr].
func (root *Root) ListXattrs(ctx context.Context, name string) (attrs []string, err error) {
	err = root.xattr(ctx, "ListXattrs", name, nil, func(ctx context.Context, c *v4, h handle, _ string) (err error) {
		const maxReplies = 16
		var cookie uint64
		for range maxReplies {
			var eof bool
			if attrs, eof, err = c.listXattrs(ctx, h, &cookie, attrs); eof || err != nil {
				return err
			}
		}
		return badReply("the list of extended attributes does not end")
	})
	return attrs, err
}

// listXattrs appends the names that follow the cookie, and moves that past them.
func (c *v4) listXattrs(ctx context.Context, h handle, cookie *uint64, attrs []string) (_ []string, eof bool, err error) {
	size := min(maxXattr, c.session.Load().limits.MaxResponse-overhead)
	r := c.begin(h, nfsproto.OpListXattrs)
	defer r.free()
	r.args.Uint64(*cookie)
	r.args.Word(size)
	r.call.MaxReply += int(size)
	if err := c.do(ctx, r, nfsproto.OpListXattrs); err != nil {
		return nil, false, err
	}
	*cookie = r.res.Uint64()
	for n := r.res.Word(); n > 0 && r.res.Err == nil; n-- {
		attrs = append(attrs, xattrPrefix+r.res.String(nfsproto.MaxOpaque))
	}
	eof = r.res.Bool()
	return attrs, eof, r.err()
}

// NextData returns the first stretch of the file that is no hole, from an offset on,
// or [io.EOF] if there is none. Where the server cannot tell, as without version 4.2,
// that is all the rest of the file. The file's own offset does not move.
func (f *File) NextData(offset int64) (start, end int64, err error) {
	err = f.do("NextData", func(ctx context.Context) (err error) {
		switch {
		case f.closed.Load():
			return fs.ErrClosed
		case offset < 0:
			return errNegative
		}
		if err := f.expose(ctx, offset, math.MaxInt64); err != nil {
			return err
		}
		err = f.in42(ctx, func(c *v4, ref fileRef) (err error) {
			start, end, err = c.seekData(ctx, ref, offset)
			return err
		})
		if !isVerdict(err) { // Whatever the server refuses, all of the file can still be read.
			return err
		}
		info, err := f.stat(ctx)
		if err == nil {
			start, end = offset, info.size
		}
		return err
	})
	if err == nil && start >= end {
		return 0, 0, io.EOF
	}
	return start, end, err
}

// seekData returns an empty stretch if there is no more data. A wrong answer would
// lose data in silence, so it takes none that does not add up.
func (c *v4) seekData(ctx context.Context, f fileRef, offset int64) (start, end int64, err error) {
	start, none, err := c.seek(ctx, f, offset, nfsproto.ContentData)
	if none || errors.Is(err, syscall.ENXIO) {
		return 0, 0, nil
	}
	if err == nil {
		end, _, err = c.seek(ctx, f, start, nfsproto.ContentHole)
	}
	if err == nil && (start < offset || end <= start) {
		err = statusNotSupp
	}
	return start, end, err
}

// seek sends a SEEK (RFC 7862, section 15.11).
func (c *v4) seek(ctx context.Context, f fileRef, offset int64, content uint32) (found int64, eof bool, err error) {
	r := c.begin(f.handle, nfsproto.OpSeek)
	defer r.free()
	r.putState(f.state)
	r.args.Uint64(uint64(offset))
	r.args.Word(content)
	if err := c.do(ctx, r, nfsproto.OpSeek); err != nil {
		return 0, false, err
	}
	eof, found = r.res.Bool(), decodeSize(&r.res)
	return found, eof && r.res.Err == nil, r.err()
}

// PunchHole makes a range of the file read as zeros and frees its storage. The size
// stays as it is. Without version 4.2 the error matches [errors.ErrUnsupported].
func (f *File) PunchHole(offset, length int64) error {
	return f.change("PunchHole", func(ctx context.Context) error {
		if offset < 0 || length <= 0 || length > math.MaxInt64-offset {
			return errNegative
		}
		return f.in42(ctx, func(c *v4, ref fileRef) error {
			r := c.begin(ref.handle, nfsproto.OpDeallocate)
			defer r.free()
			r.onlyOnce(scope{handle: ref.handle, first: offset, last: offset + length - 1})
			r.putState(ref.state)
			r.args.Uint64(uint64(offset))
			r.args.Uint64(uint64(length))
			return c.do(ctx, r, nfsproto.OpDeallocate)
		})
	})
}
