// Package rxewindows lets tests run the ibv provider's memory windows on rxe.
// That is only for a virtual machine: rxe does not enforce a window's bounds,
// and a peer that invalidates a window twice crashes the kernel.
package rxewindows

import "github.com/xprtrdma/xprtrdma/verbs"

// Allow makes an ibv provider that has not been used yet choose windows on rxe
// too. It is nil unless package ibv is built with the tag lab.
var Allow func(verbs.Provider)
