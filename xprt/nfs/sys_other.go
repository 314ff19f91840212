//go:build !linux

package nfs

import "archive/tar"

// Sys returns the one portable type in which archive/tar looks for the owner.
func (i *fileInfo) Sys() any {
	return &tar.Header{
		Uid: int(i.attr.UID), Gid: int(i.attr.GID), Devmajor: int64(i.attr.Major), Devminor: int64(i.attr.Minor),
		AccessTime: i.attr.AccessTime, ChangeTime: i.attr.ChangeTime,
	}
}
