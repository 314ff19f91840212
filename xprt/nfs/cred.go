package nfs

import (
	"fmt"
	"io/fs"
	"os"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

// The limits of an AUTH_SYS credential (RFC 5531, appendix A).
const (
	maxMachine = 255
	maxGroups  = 16
)

// ProcessCred returns this process's identity, which is the default of [Config.Cred]:
// its effective user and group, and its first 16 other groups. Where there are no
// such IDs, as on Windows, it is nobody's, 65534.
func ProcessCred() *oncrpc.AuthSys {
	host, _ := os.Hostname() // An empty name will do.
	cred := &oncrpc.AuthSys{Machine: host[:min(len(host), maxMachine)], UID: nobody, GID: nobody}
	if uid := os.Geteuid(); uid != -1 {
		cred.UID, cred.GID = uint32(uid), uint32(os.Getegid())
	}
	groups, _ := os.Getgroups() // So will no groups.
	for _, gid := range groups[:min(len(groups), maxGroups)] {
		cred.GIDs = append(cred.GIDs, uint32(gid))
	}
	return cred
}

func encodeCred(cred *oncrpc.AuthSys) (rpcmsg.Auth, error) {
	body, err := cred.MarshalBinary()
	if err != nil {
		return rpcmsg.Auth{}, fmt.Errorf("%w: Cred: %w", fs.ErrInvalid, err)
	}
	return rpcmsg.Auth{Flavor: rpcmsg.AuthSys, Body: body}, nil
}
