package nfs

import (
	"context"
	"errors"

	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

// maxACL is the room for an ACL in a reply. Linux's limit is 64 KiB in version 4,
// and less in version 3.
const maxACL = 64 << 10

// The procedures of NFSACL, the program that Solaris and Linux serve beside version 3.
const (
	procGetACL = 1
	procSetACL = 2

	// wholeACL asks for the access entries and the default ones, and the counts of both.
	wholeACL = 0xf
)

// CopyACL gives the file to the access control list of the file from, which also sets
// its permissions. A program that replaces a file by renaming another over it needs
// this, since the group's bits in the mode of a file with an ACL are the most that
// any entry allows, and not what the group may do.
//
// It follows symbolic links. If the server shows no ACLs, the error matches
// [errors.ErrUnsupported].
func (root *Root) CopyACL(ctx context.Context, from, to string) error {
	return root.at(ctx, "CopyACL", from, follow, func(ctx context.Context, model place) error {
		p, err := root.resolve(ctx, to, follow|forChange)
		if err != nil {
			return pathError("copyacl", to, err)
		}
		return root.fsys.proto.copyACL(ctx, model.handle, p.handle)
	})
}

// copyACL does not decode the list, since the end of GETACL's result is the end of
// SETACL's arguments.
func (c *v3) copyACL(ctx context.Context, from, to handle) error {
	get := c.beginIn(nfsproto.ProgramNFSACL, procGetACL, from)
	defer get.free()
	get.args.Word(wholeACL)
	get.call.MaxReply += maxACL
	if err := c.do(ctx, get); errors.Is(err, oncrpc.ErrProgUnavail) || errors.As(err, new(oncrpc.VersionError)) {
		return statusNotSupp
	}
	get.postOpAttr()
	if err := get.err(); err != nil {
		return err
	}
	set := c.beginIn(nfsproto.ProgramNFSACL, procSetACL, to)
	defer set.free()
	set.args.Fixed(get.res.Take(int64(get.res.Left())))
	return c.doChange(ctx, set, fileScope(to))
}

// copyACL does not decode the attribute (RFC 8881, section 6.2.1).
func (c *v4) copyACL(ctx context.Context, from, to handle) error {
	mask := nfsproto.BitmapOf(nfsproto.AttrACL)
	get := c.begin(from, nfsproto.OpGetattr)
	defer get.free()
	get.args.Bitmap(mask)
	get.call.MaxReply += maxACL
	c.arrive(ctx, get, nil)
	get.skipResult(nfsproto.OpGetattr)
	given, acl := get.res.Bitmap(), get.res.Opaque(maxACL)
	if err := get.err(); err != nil {
		return err
	}
	if given != mask || len(acl) <= 4 { // Ganesha gives a list with no entries for a file that has none.
		return statusNotSupp
	}
	set := c.begin(to, nfsproto.OpSetattr)
	defer set.free()
	set.onlyOnce(fileScope(to))
	set.putState(nil)
	set.args.Bitmap(mask)
	set.args.Opaque(acl)
	return c.do(ctx, set, nfsproto.OpSetattr)
}
