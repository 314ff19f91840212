// Package blob defines the RPC program that the native example serves and the
// typed example calls.
package blob

import "github.com/xprtrdma/xprtrdma/xprt/oncrpc"

// The program's number is from the range that RFC 5531 leaves for local use.
const (
	Program = 0x20004991
	Version = 1
)

// The procedures.
const (
	Size = 1 // from void to the blob's length, a uint64
	Read = 2 // from ReadArgs to ReadResult
)

// ReadArgs names a range of the blob.
type ReadArgs struct {
	Offset uint64
	Count  uint32
}

// ReadResult has as much of that range as exists.
type ReadResult struct {
	Data oncrpc.Payload // moves by RDMA Write, unless it is small
}
