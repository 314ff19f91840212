// Package nfs is a client of NFS versions 3 (RFC 1813) and 4.1 (RFC 8881), over
// RDMA or TCP, in the shapes of package os.
//
//	fsys, err := nfs.Mount(ctx, "nfs://nfs1/export", nil)
//	f, err := fsys.Open(ctx, "train/shard-0001.tar")
//	n, err := f.ReadAt(buf, off) // straight into buf, by RDMA Write
//
// It has no cache, locks, delegations, ACLs or pNFS. Every operation asks the
// server, so a read sees every write that has returned, from any client that
// does not cache either.
//
// # Names
//
// A name is a path from the mounted directory, with slashes between its parts,
// which may hold any bytes but NUL. Symbolic links are followed here, as by an
// [os.Root]: a name fails if it leads out of the mounted directory, through an
// absolute link, or through more than 40 links.
//
// # Errors
//
// Errors other than [io.EOF] are of type [*fs.PathError]; [FS.Unmount] may join
// several. One that the server gave holds a [Status], and matches [fs.ErrNotExist]
// and its kin by [errors.Is], though not by [os.IsNotExist].
//
// A change whose error matches [xprt.ErrMayHaveRun], as after a cancellation, had
// been sent: the server may have made it, or may still make it. Later changes to
// the same bytes or the same name wait for it to end, and so does [FS.Unmount].
//
// # Durability
//
// When a write returns, the server has the data, though perhaps only in memory.
// [File.Sync] and [File.Close] return nil only once it is stable. If the server
// restarted in between, they return [ErrDataLost], since no copy is kept. That
// cannot happen to [File.ReadFrom], to [FS.WriteFile] or to a file opened with
// [os.O_SYNC], which write again whatever the server lost before they return.
package nfs
