package nfscmd

import (
	"cmp"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/internal/address"
)

func parseRemote(s, port string) (addr, path string, err error) {
	r, err := address.ParseRemote(s)
	if err != nil {
		return "", "", cli.Usagef("%q: %w", s, err)
	}
	r.Port = cmp.Or(r.Port, port)
	return r.Addr(), r.Path, nil
}
