package xprt

// A Binding knows which items of a program's messages are eligible for direct
// data placement, and how long its replies can be (RFC 8166, section 6). The
// adapters of package stream need one because they see only encoded messages.
// Package nfsbind has the one for NFS.
//
// Messages start at their XID and come from a peer, so a Binding must expect
// any bytes. An item is named by the offset of its length word. The methods
// are called concurrently, must not block and must not keep their arguments.
// They may change values in a message, but not its layout.
type Binding interface {
	// Call examines a call, from which payloads have been taken out, and fills
	// in plan, which starts empty. It leaves plan empty for a program that it
	// does not know. After an error the call is answered with GARBAGE_ARGS.
	Call(call []byte, payloads []Payload, plan *Plan) error

	// Reply appends to items the eligible items of the reply to call, in
	// order, empty ones too. If placed[i] exists and is not empty, the bytes
	// of the ith item are there and not in reply. Of call, only the RPC header
	// is sure to be whole. An error says that the reply could not be followed
	// to its end; the items before that point are still returned.
	Reply(call, reply []byte, placed [][]byte, items []int) ([]int, error)
}

// A Plan says how a call and its reply can travel.
type Plan struct {
	// Items are the call's eligible items, in order.
	Items []int

	// Sinks has the most bytes of each of the reply's first eligible items,
	// for which Write chunks should be offered.
	Sinks []int

	// MaxReply bounds the reply as [Call.MaxReply] does. Zero means that no
	// bound is known.
	MaxReply int

	// CallbackSizes has the offsets of the words, if any, in which the call says
	// how long the server's callbacks and their replies may be. An adapter lowers
	// them to what fits inline, since the backchannel has no chunks.
	CallbackSizes []int
}
