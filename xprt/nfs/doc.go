// Package nfs is a client of NFS versions 3 (RFC 1813) and 4.1 (RFC 8881), over
// RDMA or TCP, in the shapes of package os.
//
//	fsys, err := nfs.Mount(ctx, "nfs://nfs1/export", nil)
//	f, err := fsys.Open(ctx, "train/shard-0001.tar")
//	n, err := f.ReadAt(buf, off) // straight into buf, by RDMA Write
//
// The methods on names are those of [Root], which an [FS] embeds. There are no
// delegations, ACLs or pNFS.
//
// # Names
//
// A name is a path from a Root, of under 4,096 bytes, with slashes between its parts,
// which may hold any bytes but NUL. Symbolic links are followed here, as by an
// [os.Root]: a name fails if it leads out of the Root, through an absolute link, or
// through more than 40 links. A link at the end of a name is not followed by Lstat,
// Lchown, Lchtimes, Readlink, Link, Rename, Remove and RemoveAll, or with O_EXCL.
//
// # Errors
//
// Errors other than [io.EOF] are of type [*fs.PathError]; [FS.Unmount] may join
// several. One that the server gave holds a [Status], and matches [fs.ErrNotExist]
// and its kin by [errors.Is]. [os.IsNotExist] works only through [Root.FS].
//
// A change whose error matches [xprt.ErrMayHaveRun], as after a cancellation, had
// been sent: the server may have made it, or may still make it. Later changes to
// the same bytes or the same name wait for it to end, and so does [FS.Unmount].
//
// # Consistency
//
// Names, attributes and the end of a file always come from the server, and a mount
// sees its own writes. [File.Read] reads ahead and [File.Write] gathers, so between
// clients the rule is close-to-open: what one has closed, synced or unlocked, another
// sees once it opens the file or takes a [Lock].
//
// # Durability
//
// [File.Sync] and [File.Close] return nil only once the file's data is stable. Until
// then the client keeps a copy, within [Config.Memory], and writes it again if the
// server restarts. It commits by itself after 5 s, or when memory runs short. The flag
// [Direct] turns all copies off.
package nfs
