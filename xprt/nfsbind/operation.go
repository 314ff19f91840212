package nfsbind

import (
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// OperationName names the main operation of an NFSv4 COMPOUND, such as "READ"
// for SEQUENCE, PUTFH and READ. That is the first that does more than choose a
// file or look at it, and failing that the first that looks. It returns ""
// for any other call, and for one that RPCSEC_GSS has wrapped. It suits
// [xprt.Telemetry].
func OperationName(call []byte) string {
	if rpcmsg.MethodOf(call) != compound {
		return ""
	}
	var header rpcmsg.Call
	n, err := header.Parse(call)
	if err != nil || wrapped(header.Cred) {
		return ""
	}
	// The tag and the minor version come first (RFC 8881, section 16.2.1).
	w := walker{Decoder: nfsproto.Decoder{Msg: call, Off: n}, maxIO: ^uint32(0)} // with no limit, the walk changes nothing
	w.opaque()
	w.Word()
	name, looks := "", false
	for count := w.Word(); count > 0; count-- {
		op, p := w.operation()
		if w.Err != nil {
			break
		}
		switch op {
		case nfsproto.OpSequence, nfsproto.OpPutFH, nfsproto.OpPutPubFH, nfsproto.OpPutRootFH,
			nfsproto.OpSaveFH, nfsproto.OpRestoreFH, nfsproto.OpGetFH:
			if !looks {
				name = nfsproto.OpName(op)
			}
		case nfsproto.OpGetattr, nfsproto.OpAccess, nfsproto.OpVerify, nfsproto.OpNVerify:
			if !looks {
				name, looks = nfsproto.OpName(op), true
			}
		default:
			return nfsproto.OpName(op)
		}
		w.walk(p.args)
	}
	return name
}
