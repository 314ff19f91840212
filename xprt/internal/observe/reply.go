package observe

import (
	"cmp"
	"encoding/binary"
	"math"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// A reply is what a call's reply says of it.
type reply struct {
	// statusAt is the number of the word of the results that is NFS's status, from
	// 1. It is 0 if there is none that can be read.
	statusAt uint8

	failed  bool // the reply is a refusal, or its NFS status means trouble
	status  trace.Status
	nfs     nfsStatus
	size    uint32
	handler time.Duration
}

// read takes the accept_stat or reject_stat (RFC 5531, section 9), and NFS's status.
func (r *reply) read(msg []byte, size int) {
	r.size = uint32(size)
	n := rpcmsg.MinReplyLen
	// Nearly every reply is accepted, has an empty verifier and says SUCCESS.
	if len(msg) >= n && binary.BigEndian.Uint32(msg[4:]) == rpcmsg.TypeReply && [16]byte(msg[8:]) == [16]byte{} {
		r.status = trace.Success
	} else if r.status, n = statusOf(msg); r.status != trace.Success {
		r.failed = r.status != trace.NoStatus
		return
	}
	if end := n + 4*int(r.statusAt); r.statusAt != 0 && end <= len(msg) {
		status := binary.BigEndian.Uint32(msg[end-4:])
		r.nfs, r.failed = nfsStatus(min(status, math.MaxUint16-1)+1), meansTrouble(status)
	}
}

func statusOf(msg []byte) (status trace.Status, headerLen int) {
	var header rpcmsg.Reply
	switch n, err := header.Parse(msg); {
	case err != nil:
		return trace.NoStatus, 0
	case header.Denied:
		return trace.RPCMismatch + trace.Status(header.Stat), n
	case header.Stat > rpcmsg.SystemErr:
		return trace.OtherStatus, n
	default:
		return trace.Success + trace.Status(header.Stat), n
	}
}

// errorType names the failure of a reply to that version of its program.
func (r *reply) errorType(version uint32) string {
	return cmp.Or(r.nfs.name(version), r.status.String())
}

// hasNFSStatus reports whether a procedure's results begin with NFS's status, as
// those of all but NULL do (RFC 1813, section 3.3; RFC 8881, section 16.2.2).
func hasNFSStatus(m rpcmsg.Method) bool {
	return m.Program == nfsproto.ProgramNFS && (m.Version == 3 || m.Version == 4) && m.Procedure != 0
}

// nfsStatusPlace returns [reply.statusAt] for a call of such a procedure.
// RPCSEC_GSS wraps the results as its credential's service says (RFC 2203,
// sections 5 and 5.3.3.2).
func nfsStatusPlace(call []byte) uint8 {
	const (
		flavorAt, serviceAt = 24, 44
		none, integrity     = 1, 2
	)
	if len(call) < serviceAt+4 || binary.BigEndian.Uint32(call[flavorAt:]) != rpcmsg.AuthGSS {
		return 1
	}
	switch binary.BigEndian.Uint32(call[serviceAt:]) {
	case none:
		return 1
	case integrity:
		return 3 // after a length and a sequence number
	}
	return 0
}

// An nfsStatus is one more than a status of NFS, so that zero means none.
type nfsStatus uint16

func (s nfsStatus) name(version uint32) string {
	protocol, ok := nfsproto.NFS4, "NFS4_OK"
	if version == 3 {
		protocol, ok = nfsproto.NFS3, "NFS3_OK"
	}
	switch s {
	case 0:
		return ""
	case nfsproto.OK + 1:
		return ok
	}
	return cmp.Or(protocol.StatusName(uint32(s)-1), other)
}

// meansTrouble tells the statuses that someone must see to from the answers that
// a healthy server gives to describe its files and its abilities.
func meansTrouble(status uint32) bool {
	switch status {
	case nfsproto.OK:
	case nfsproto.ErrNoEnt, nfsproto.ErrExist, nfsproto.ErrNotEmpty, nfsproto.ErrNameTooLong, nfsproto.ErrXDev: // of names
	case nfsproto.ErrNotDir, nfsproto.ErrIsDir, nfsproto.ErrSymlink, nfsproto.ErrWrongType: // of a file's type
	case nfsproto.ErrPerm, nfsproto.ErrAccess, nfsproto.ErrDenied, nfsproto.ErrWrongSec: // of rights and locks
	case nfsproto.ErrSame, nfsproto.ErrNotSame, nfsproto.ErrNotSync, nfsproto.ErrCompleteAlready: // of a condition
	case nfsproto.ErrNXIO, nfsproto.ErrNoXattr, nfsproto.ErrBadCookie, nfsproto.ErrInval: // of what was looked for
	case nfsproto.ErrNotSupp, nfsproto.ErrAttrNotSupp, nfsproto.ErrMinorVersMismatch: // of abilities
	default:
		return true
	}
	return false
}
