// Package xprtrdma is the root of a library that carries ONC RPC and NFS over
// RDMA. It has no API of its own. Start with one of these:
//
//   - [github.com/xprtrdma/xprtrdma/xprt/stream], to put an existing NFS or RPC
//     program on RDMA
//   - [github.com/xprtrdma/xprtrdma/xprt/oncrpc], for typed calls and handlers
//   - [github.com/xprtrdma/xprtrdma/xprt], for encoded messages and no copies
//   - [github.com/xprtrdma/xprtrdma/verbs], for RDMA without RPC
package xprtrdma
