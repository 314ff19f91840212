//go:build lab

package ibv

import (
	"github.com/xprtrdma/xprtrdma/internal/testkit/rxewindows"
	"github.com/xprtrdma/xprtrdma/verbs"
)

// Only a program that is built for the lab's virtual machines can use rxe's windows.
func init() {
	rxewindows.Allow = func(p verbs.Provider) { p.(*Provider).mode = unsafeWindows }
}
