// Package nfsd is a server of NFS versions 3 (RFC 1813) and 4.1 (RFC 8881), over
// RDMA and TCP, for any storage.
//
//	dir, err := nfsd.OpenDir("/srv/data", nil)
//	srv, err := nfsd.New(dir, nil)
//	err = srv.ListenAndServe(ctx, "127.0.0.1:20049", "127.0.0.1:2049")
//
// A [Server] speaks the protocols, and a [Backend] keeps the files. [OpenDir]
// makes one of a local directory, and [FS] of an fs.FS. Package nfsdtest checks
// one of your own.
//
// The server has MOUNT and a reply cache for version 3, and sessions, opens, share
// reservations, locks, leases and a grace time for 4.1. It has no delegations,
// pNFS, ACLs, NLM, 4.0 or 4.2. Owners are decimal IDs in both versions.
//
// # Durability
//
// A stable WRITE and a COMMIT are answered only after [Backend.Sync]. The write
// verifier changes at each start, after a Write or Sync that fails in the storage,
// and with [Backend.Losses]. Clients then send again all that they have not yet
// seen committed.
package nfsd
