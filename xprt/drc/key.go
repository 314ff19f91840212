package drc

import (
	"hash/crc32"
	"hash/maphash"
	"net/netip"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// hashedArgs is how much of the arguments gets the keyed hash. It covers NFS's handles,
// names and offsets. The rest, which is a WRITE's data, gets a CRC, at several times the speed.
const hashedArgs = 1024

var seed = maphash.MakeSeed()

// A key is what a call and its duplicates have in common.
type key struct {
	client netip.Addr
	xid    uint32
	method rpcmsg.Method
	flavor uint32
	size   int64  // of the arguments
	sum    uint64 // of the credential and the start of the arguments
	crc    uint32 // of the rest
}

// set reports whether req is a call that can be cached. The key is the same
// whether a payload came inline or in a chunk, which can change when a client
// reconnects.
func (k *key) set(req *xprt.Request) bool {
	var call rpcmsg.Call
	at, err := call.Parse(req.Msg)
	if err != nil || call.Cred.Flavor == rpcmsg.AuthGSS {
		return false
	}
	*k = key{client: req.RemoteAddr.Addr().Unmap(), xid: call.XID, method: call.Method, flavor: call.Cred.Flavor}

	var h maphash.Hash
	h.SetSeed(seed)
	cred := call.Cred.Body
	if call.Cred.Flavor == rpcmsg.AuthSys && len(cred) >= 4 {
		cred = cred[4:] // some clients put the time of sending in the stamp
	}
	maphash.WriteComparable(&h, len(cred))
	h.Write(cred)
	if _, err := rpcmsg.CheckPayloads(req.Msg, req.Payloads); err != nil || len(req.Payloads) > 0 && req.Payloads[0].Position < at {
		return false
	}
	header := at // the first piece starts with the RPC header, which is left out
	rpcmsg.Pieces(req.Msg, req.Payloads, func(piece []byte) {
		piece, header = piece[header:], 0
		start := min(int64(len(piece)), max(hashedArgs-k.size, 0))
		h.Write(piece[:start])
		k.crc = crc32.Update(k.crc, crc32.IEEETable, piece[start:])
		k.size += int64(len(piece))
	})
	k.sum = h.Sum64()
	return true
}
