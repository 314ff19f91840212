package stream

import (
	"encoding/binary"

	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// fitCallbacks lowers the lengths that a call states for callbacks to what fits
// inline on the connections that conns returns, because the backchannel has no
// chunks (RFC 8267, section 6.5.2). A client on TCP knows nothing of that limit.
func (x *exchange) fitCallbacks(conns func() []xprt.ConnInfo) {
	offsets := x.plan.CallbackSizes
	if len(offsets) == 0 {
		return
	}
	list := conns()
	if len(list) == 0 { // The next connection is sure of only the least threshold.
		list = []xprt.ConnInfo{{InlineSend: rpcrdma.MinInline, InlineRecv: rpcrdma.MinInline}}
	}
	for _, conn := range list {
		room := uint32(min(conn.InlineSend, conn.InlineRecv) - rpcrdma.MinHeaderLen)
		for _, at := range offsets {
			if at >= 0 && at <= len(x.req.Msg)-4 {
				word := x.req.Msg[at:]
				binary.BigEndian.PutUint32(word, min(binary.BigEndian.Uint32(word), room))
			}
		}
	}
}
