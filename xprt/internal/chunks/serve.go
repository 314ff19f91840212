package chunks

import (
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/rpcrdma"
)

// FirstRead returns the number of segments in the first chunk of a sorted Read
// list, and their length. Segments with one position are one chunk (RFC 8166,
// section 3.4.5).
func FirstRead(reads []rpcrdma.ReadSegment) (segments int, size int64) {
	for segments < len(reads) && reads[segments].Position == reads[0].Position {
		size += int64(reads[segments].Length)
		segments++
	}
	return segments, size
}

// WithoutPadding cuts the XDR padding that a client may leave in a Read chunk
// (RFC 8166, section 3.4.5.2). length is the word before the chunk, which for an
// opaque is its length. The item may be of another type, so the tail is cut only if
// it is all zeros: padding the payload again then gives back the same message.
func WithoutPadding(data []byte, length uint32) []byte {
	switch {
	case uint64(length) >= uint64(len(data)):
		return data
	case string(data[length:]) != string(rpcmsg.Padding(int(length))):
		return data
	}
	return data[:length:length]
}

// KeyToInvalidate returns the key for a Send With Invalidate (RFC 8797, section
// 4.1), if the call has exactly one. With several, one might be shared
// with other calls, as the key of Linux's pad segment is.
func KeyToInvalidate(h *rpcrdma.Header) (key uint32, ok bool) {
	several, used := false, false
	see := func(seg rpcrdma.Segment) {
		several = several || ok && seg.Handle != key
		used = used || seg.Length > 0
		key, ok = seg.Handle, true
	}
	for _, seg := range h.Reads {
		see(seg.Segment)
	}
	for _, chunk := range h.Writes {
		for _, seg := range chunk {
			see(seg)
		}
	}
	for _, seg := range h.Reply {
		see(seg)
	}
	return key, used && !several && key != 0
}
