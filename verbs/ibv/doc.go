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
// Memory from [Provider.Alloc], or given to [Register], is registered once, for local
// access only, and requests that use it make no system call. Any other slice works too:
// it is copied if it has up to 128 KiB, and otherwise registered for the request. No
// such registration is kept, because Go may give a freed slice's address other pages.
//
// # Remote access
//
// User space has no REG_MR. Where the device has sound type 2 memory windows,
// a [verbs.MR] is a window, bound by a request in the poster's chain.
// Elsewhere [verbs.MR.Map] registers the buffer and OpLocalInv deregisters it;
// those completions are marked [verbs.Emulated], and the peer may not
// invalidate keys. Either way a key works on one connection only.
//
// With [verbs.MayCopy], a buffer of up to 128 KiB that would have to be registered is
// copied instead. Without windows the copy lies in a pool whose keys last as long as it
// is in use, and which holds nothing that is not that peer's own.
//
// rxe does not enforce a window's bounds, and invalidating one of its windows twice
// crashes the kernel, so its windows are not used. mlx5 refuses the second invalidation,
// so a LOCAL_INV that races the peer's Send With Invalidate can end the connection.
//
// # Limits
//
// Immediates and atomics exist on InfiniBand and RoCE, and datagrams on RoCE. User
// space has no READ_WITH_INV. Intel's cards on iWARP do not pass on the Read depths of
// a connection request, so there a listener's [verbs.Info.Peer] lacks them.
//
// On siw, what the accepting side posts waits for its first Receive to complete, or until
// the connection is a second old. An RPC server never waits, since its client sends first.
//
// Linux cannot abandon an iWARP dial. One that is cancelled returns within 0.5 s, and
// leaves its queue pair and a few goroutines until the peer answers or the driver gives up.
//
// If a listener's device is removed, Accept fails; a listener on every address carries on,
// and takes up new devices. libibverbs does not free the queues of a card that has gone. The
// provider reads a device's asynchronous events, so other users of librdmacm in the same
// process may miss theirs.
//
// This package has run on Linux's software devices, rxe and siw. It has not
// met a real card.
package ibv
