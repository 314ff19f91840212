package nfsd

import (
	"path"
	"strings"

	proto "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// proceduresMount has the procedures of MOUNT (RFC 1813, section 5.2). The server
// keeps no list of mounts, which would only be a guess.
var proceduresMount = [...]procedure{
	proto.MountMnt:     (*call).mnt,
	proto.MountDump:    func(c *call) { c.out.Bool(false) },
	proto.MountUmnt:    func(*call) {},
	proto.MountUmntAll: func(*call) {},
	proto.MountExport:  (*call).exports,
}

// mnt finds the root or a directory below it, as far as the caller may search.
func (c *call) mnt() {
	dirPath := c.in.String(proto.MaxMountPath)
	if !c.decoded() {
		return
	}
	dir, st := file{handle: c.s.info.Root}, ok
	for name := range strings.SplitSeq(path.Clean("/"+dirPath), "/") {
		if name != "" && st == ok {
			dir, st = c.lookup(dir.handle, name)
		}
	}
	if st == ok && dir.known && !dir.attr.Mode.IsDir() {
		st = proto.ErrNotDir
	}
	if c.putStatus(st) {
		c.putHandle(dir.handle)
		c.putSecurity(true)
	}
}

func (c *call) exports() {
	c.out.Bool(true)
	c.out.String("/")
	for _, network := range c.s.cfg.Allow {
		c.out.Bool(true)
		c.out.String(network.String())
	}
	c.out.Bool(false) // the end of the networks
	c.out.Bool(false) // the end of the exports
}
