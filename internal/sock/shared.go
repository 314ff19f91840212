package sock

import "net"

// A Shared connection is one whose bytes pass through memory that the peer has
// mapped too. It shows them where they lie, which saves a copy.
//
// Peek and Discard belong to one reader, who may not call Read meanwhile. TryWrite
// and Write belong to one writer at a time. Close must wait until neither is in one of
// this interface's own methods, or holds bytes from Peek.
type Shared interface {
	net.Conn

	// Peek returns the bytes that have come and have not been discarded, or at least
	// MinPeek of them. If wait is set, it first waits until there are more than it last
	// returned. alone is as in spin.Policy.
	//
	// The peer can change the bytes at any time. Copy what is to be checked.
	Peek(wait, alone bool) ([]byte, error)

	// Discard gives back the first n bytes that Peek returned.
	Discard(n int)

	// TryWrite is as in [Socket].
	TryWrite(pieces [][]byte) (int, error)
}

// MinPeek is how many bytes a [Shared] connection can show at once.
const MinPeek = 128 << 10
