// Package ibv is the provider for RDMA devices: InfiniBand, RoCE and iWARP
// cards, through libibverbs and librdmacm.
//
// It needs Linux, cgo and the build tag ibv:
//
//	apt-get install libibverbs-dev librdmacm-dev
//	go build -tags ibv
//
// In any other build the package still compiles, and whatever needs a device
// fails with an error that matches [errors.ErrUnsupported].
//
// # Memory
//
// Memory from [Provider.Alloc] is registered once, for local access only, and
// requests that use it make no system call. Any other slice works too: it is
// copied if it is small, and registered for the request if it is large.
//
// # Remote access
//
// User space has no REG_MR. Where the device has sound type 2 memory windows,
// a [verbs.MR] is a window, bound by a request in the poster's chain.
// Elsewhere [verbs.MR.Map] registers the buffer and OpLocalInv deregisters it;
// those completions are marked [verbs.Emulated], and the peer may not
// invalidate keys. Either way a key works on one connection only.
//
// This package has run on Linux's software devices, rxe and siw. It has not
// met a real card.
package ibv
