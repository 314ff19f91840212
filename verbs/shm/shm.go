// Package shm is a verbs provider for two processes on one Linux host. It carries
// iWARP's frames through two rings in shared memory, so a busy connection makes no
// system call. It is not RDMA, and needs no device, privilege or cgo.
//
// A peer reaches only the rings, and never registered memory: each side checks every
// key and copies the bytes itself, as package iwarp does. Nothing in the rings is trusted.
//
// Addresses are "host:port" as for any provider, and the host must be this one. The
// two ends meet at a Unix socket that is named after the port, so a port has one listener
// whatever its address, and any user may take a free one. Every peer has a loopback
// address, unless the listener has another: then it has that.
package shm

import (
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
)

// Config holds a provider's settings. The zero value gives the defaults.
type Config struct {
	// Dir is a directory for the listeners' sockets, whose permissions then decide
	// who may connect. Containers that have networks of their own can share it. By
	// default the sockets have no file, and belong to the network namespace.
	Dir string

	// NoPolling makes an end sleep as soon as its ring is empty or full. By default
	// it polls for up to 100 µs while traffic is brisk and a core is spare.
	NoPolling bool
}

// New returns a provider, which holds only settings. cfg may be nil, and is not
// kept. On other systems than Linux, Resolve and Listen fail with an error that
// matches [errors.ErrUnsupported].
func New(cfg *Config) verbs.Provider {
	var n network
	if cfg != nil {
		n.cfg = *cfg
	}
	return iwarp.New(&iwarp.Config{Network: n})
}

type network struct{ cfg Config }

func (network) Name() string { return "shm" }
