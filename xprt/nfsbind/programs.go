package nfsbind

import "github.com/xprtrdma/xprtrdma/internal/rpcmsg"

const (
	programNFS    = 100003
	programMount  = 100005
	programNFSACL = 100227
)

var (
	read3    = rpcmsg.Method{Program: programNFS, Version: 3, Procedure: 6}
	compound = rpcmsg.Method{Program: programNFS, Version: 4, Procedure: 1}
)

// programs has every procedure but COMPOUND.
var programs = []struct {
	number, version uint32
	name            string
	procedures      []procedure
}{
	{programNFS, 3, "nfs3", nfs3},
	{programNFS, 4, "nfs4", nfs3[:1]}, // NULL
	{programNFSACL, 3, "nfsacl3", nfsacl3},
	{programMount, 3, "mount3", mount3},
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
		for i, proc := range p.procedures {
			names[rpcmsg.Method{Program: p.number, Version: p.version, Procedure: uint32(i)}] = p.name + "/" + proc.name
		}
	}
	return names
}()

// MethodName names the procedures of NFSv3, NFSv4, NFSACL and MOUNT, such as
// "nfs3/READ", and returns "" for any other. It suits [xprt.Telemetry].
func MethodName(program, version, procedure uint32) string {
	return names[rpcmsg.Method{Program: program, Version: version, Procedure: procedure}]
}
