package nfs

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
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

// flavorNames has the security flavors by the names that the option sec gives them.
var flavorNames = map[uint32]string{
	rpcmsg.AuthNone: "none", rpcmsg.AuthSys: "sys",
	gss.None.Flavor(): gss.None.String(), gss.Integrity.Flavor(): gss.Integrity.String(), gss.Privacy.Flavor(): gss.Privacy.String(),
}

// chooseCred returns the credential for an export that takes those flavors. It gives
// up AUTH_SYS for AUTH_NONE, which claims less. It never gives up Kerberos.
func (s *settings) chooseCred(cred rpcmsg.Auth, flavors []uint32) (rpcmsg.Auth, error) {
	want := cred.Flavor
	if s.Security != 0 {
		want = s.Security.Flavor()
	}
	switch {
	case len(flavors) == 0, slices.Contains(flavors, want):
		return cred, nil
	case s.Security == 0 && slices.Contains(flavors, rpcmsg.AuthNone):
		return rpcmsg.Auth{}, nil
	}
	names := make([]string, len(flavors))
	for i, flavor := range flavors {
		names[i] = cmp.Or(flavorNames[flavor], fmt.Sprint(flavor))
	}
	return cred, fmt.Errorf("%w: the export takes sec=%s, and not %s", errFlavor, listSome(names), flavorNames[want])
}

var errFlavor = fmt.Errorf("%w for this security flavor (the krb5 ones are Kerberos)", fs.ErrPermission)

// refusesFlavor reports whether a mount has failed only for its security flavor.
func refusesFlavor(err error) bool {
	const tooWeak = oncrpc.AuthError(5) // RFC 5531, section 9
	return errors.Is(err, errFlavor) || errors.Is(err, Status(nfsproto.ErrWrongSec)) || errors.Is(err, tooWeak)
}
