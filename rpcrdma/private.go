package rpcrdma

import "bytes"

// The inline sizes that private data can state, in steps of MinInline.
const (
	MinInline = 1024
	MaxInline = 256 * 1024
)

// PrivateData is what each side states when it connects (RFC 8797).
type PrivateData struct {
	// RemoteInvalidation says that Send With Invalidate is welcome.
	RemoteInvalidation bool

	// SendSize and RecvSize are the longest Send that this side makes and
	// takes, transport header included.
	SendSize, RecvSize int
}

const (
	privateStart = "\xf6\xab\x0e\x18\x01" // the format's identifier and version
	privateLen   = 8
)

// Append appends the encoded form to b. The sizes are rounded down to a
// multiple of 1024, and kept from MinInline to MaxInline.
func (p PrivateData) Append(b []byte) []byte {
	var flags byte
	if p.RemoteInvalidation {
		flags = 1
	}
	code := func(size int) byte { return byte(min(max(size, MinInline), MaxInline)/MinInline - 1) }
	return append(append(b, privateStart...), flags, code(p.SendSize), code(p.RecvSize))
}

// ParsePrivateData finds the private data in b, where other layers may have
// put bytes before and after it. If there is none, ok is false and p holds
// what the peer is then taken to mean: 1024 bytes each way, no invalidation.
func ParsePrivateData(b []byte) (p PrivateData, ok bool) {
	i := bytes.Index(b, []byte(privateStart))
	if i < 0 || len(b)-i < privateLen {
		return PrivateData{SendSize: MinInline, RecvSize: MinInline}, false
	}
	return PrivateData{
		RemoteInvalidation: b[i+5]&1 != 0,
		SendSize:           (int(b[i+6]) + 1) * MinInline,
		RecvSize:           (int(b[i+7]) + 1) * MinInline,
	}, true
}
