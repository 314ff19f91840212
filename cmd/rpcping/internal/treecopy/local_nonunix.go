//go:build !unix

package treecopy

import (
	"io/fs"

	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

// Umask is the usual one, since this system has none.
var Umask fs.FileMode = 0o022

// localAttr gives every file to the user that this process calls as.
func localAttr(info fs.FileInfo) nfs.Attr {
	cred := nfs.ProcessCred()
	return nfs.Attr{UID: cred.UID, GID: cred.GID, Links: 1, Used: uint64(info.Size()), AccessTime: accessTime(info)}
}
