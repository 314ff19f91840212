package nfsbind

import (
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

var (
	read3    = rpcmsg.Method{Program: nfsproto.ProgramNFS, Version: 3, Procedure: nfsproto.ProcRead}
	compound = rpcmsg.Method{Program: nfsproto.ProgramNFS, Version: 4, Procedure: nfsproto.ProcCompound}
)

// programs has every procedure but COMPOUND.
var programs = []struct {
	number, version uint32
	name            string
	procedures      []procedure
	names           []string
}{
	{nfsproto.ProgramNFS, 3, "nfs3", nfs3, nfsproto.ProcNames[:]},
	{nfsproto.ProgramNFS, 4, "nfs4", nfs3[:1], []string{"NULL"}},
	{nfsproto.ProgramNFSACL, 3, "nfsacl3", nfsacl3, []string{"NULL", "GETACL", "SETACL"}},
	{nfsproto.ProgramMount, 3, "mount3", mount3, nfsproto.MountNames[:]},
}

func find(m rpcmsg.Method) *procedure {
	for _, p := range programs {
		if p.number == m.Program && p.version == m.Version && m.Procedure < uint32(len(p.procedures)) {
			return &p.procedures[m.Procedure]
		}
	}
	return nil
}

var names = func() map[rpcmsg.Method]string {
	names := map[rpcmsg.Method]string{compound: "nfs4/COMPOUND"}
	for _, p := range programs {
		for i, name := range p.names {
			names[rpcmsg.Method{Program: p.number, Version: p.version, Procedure: uint32(i)}] = p.name + "/" + name
		}
	}
	return names
}()

// MethodName names the procedures of NFSv3, NFSv4, NFSACL and MOUNT, such as
// "nfs3/READ", and returns "" for any other. It suits [xprt.Telemetry].
func MethodName(program, version, procedure uint32) string {
	return names[rpcmsg.Method{Program: program, Version: version, Procedure: procedure}]
}
