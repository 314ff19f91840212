// Package frwr lends memory to an RDMA peer for one I/O at a time, with fast
// registration work requests (FRWR), as Linux's xprtrdma does. It needs only
// package verbs, so it serves any protocol in which one side offers keys and
// the other Reads or Writes.
//
// An I/O goes through these steps:
//
//  1. [Pool.Map] gives each of its buffers a memory region (MR) with a new key,
//     and notes the MR in the I/O's [Set].
//  2. [Set.Register] chains a REG_MR for each in front of the Send that carries
//     the keys, so that one post does both.
//  3. When the answer comes, [Set.RemoteInvalidated] notes a key that the peer
//     has invalidated, and [Pool.UnmapAsync] invalidates the rest. If the I/O
//     is given up instead, [Pool.UnmapSync] does.
//
// The buffers are the caller's again only after step 3.
//
// A caller that manages its own send queue gives the pool a [Poster], as package
// xprt does. Or it takes the chain of LOCAL_INVs from [Set.Invalidate], posts it,
// and then calls [Pool.Release].
//
// The completion ID of each REG_MR and LOCAL_INV is the send completion queue's
// ID and the MR's. Each takes a slot in the send queue, so allow two slots for
// each key. The REG_MRs are not signalled.
//
// Any failed request ends the connection, and the pool with it, so an MR whose
// state is in doubt is never used again.
package frwr
