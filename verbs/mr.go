package verbs

// Access is the set of rights that a key gives the peer, and of hints on how to
// make the key. A provider may ignore the hints.
type Access uint8

// The rights and the hints.
const (
	RemoteRead Access = 1 << iota
	RemoteWrite
	RemoteAtomic

	// MayCopy says that the buffer serves one exchange, as an RPC's chunk does. Its
	// owner does not touch it from Map until the key's invalidation has completed,
	// and the peer's Writes do not overlap. The provider may then give the peer a
	// copy, where that costs less than a registration. See [Region.Copied].
	MayCopy

	// NoWait makes Map fail with [ErrWouldBlock] if it would have to register
	// this one buffer, which is slow, or to wait for room to lock memory.
	NoWait
)

// A Region is a mapped buffer as the peer must name it.
type Region struct {
	Key  uint32
	Addr uint64 // of the first byte; opaque, except that it shares the buffer's alignment to 8
	Len  int

	// Copied says that the peer reaches a copy of the buffer. What it has written
	// there is in the buffer once the key is invalid. The key may be wider than the
	// region and outlast it, but opens nothing except copies made for this peer.
	// Its OpLocalInv takes the [Detach] flag whatever [Caps.Detach] says, and
	// [Caps.KeysRecur] is then no concern.
	Copied bool
}

// An MR is a fast-registration memory region of one queue pair. Its cycle is
// Map, OpRegMR, an invalidation (OpLocalInv or the peer's Send With
// Invalidate), and Unmap. Its methods must not be called concurrently.
//
// Registering a valid MR is an error. Invalidating an invalid one succeeds.
type MR interface {
	// ID is fixed for the MR's life and differs between the MRs of a queue
	// pair. It is not the key and never crosses the wire.
	ID() uint32

	// Map chooses a new key for buf, which must not be empty, and implies
	// Unmap. It may take only a prefix of buf; Region.Len says how much. The
	// peer can reach the buffer from OpRegMR at the latest, until the
	// completion that reports the key's invalidation.
	//
	// A Map before Connect is a fixed registration, for keys that travel as
	// private data. It needs no OpRegMR, and lasts until Close.
	Map(buf []byte, access Access) (Region, error)

	// Unmap forgets the buffer. Call it once the key is invalid or detached,
	// or if OpRegMR was never posted.
	Unmap()

	// Close destroys the MR in any state. When it returns, the peer cannot
	// reach the buffer. [QP.Close] closes the MRs that are left.
	Close() error
}

// An Allocator hands out memory that a provider can use without registering
// or copying it. Any other memory works too, but on a NIC it is slower.
type Allocator interface {
	// Alloc returns size zeroed bytes, aligned to 8. They may lie outside Go's
	// heap, so they stay allocated until Free and must not be used after it.
	Alloc(size int) ([]byte, error)

	// Free takes back a slice that starts where one from Alloc did. No request
	// or valid key may still refer to it.
	Free(buf []byte)
}
