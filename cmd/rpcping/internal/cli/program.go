package cli

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
)

// The programs that rpcping calls.
const (
	NFSProgram   = 100003
	MountProgram = 100005
)

// A program is an RPC program that rpcping knows by name.
type program struct {
	number  uint32
	version uint32   // the default one
	names   []string // the first is the one printed
}

var programs = []program{
	{NFSProgram, 3, []string{"nfs", "nfsprog"}},
	{100227, 3, []string{"nfsacl", "nfs_acl"}},
	{MountProgram, 3, []string{"mount", "mountd"}},
	{100021, 4, []string{"nlm", "nlockmgr"}},
	{100024, 1, []string{"status", "nsm"}},
	{100000, 2, []string{"rpcbind", "portmap", "portmapper"}},
	{testprog.Program, testprog.Version, []string{"test"}},
}

func findProgram(number uint32) (program, bool) {
	for _, p := range programs {
		if p.number == number {
			return p, true
		}
	}
	return program{}, false
}

// ParseProgram takes a name, or a number in decimal or after 0x.
func ParseProgram(s string) (uint32, error) {
	s = strings.ToLower(strings.TrimSpace(s))
	var names []string
	for _, p := range programs {
		names = append(names, p.names[0])
		for _, name := range p.names {
			if s == name {
				return p.number, nil
			}
		}
	}
	n, ok := units.ParseWord(s)
	if !ok {
		return 0, fmt.Errorf("it must be a 32-bit number or one of %s", strings.Join(names, ", "))
	}
	return n, nil
}

// ProgramName returns a program's usual name, or else its number.
func ProgramName(number uint32) string {
	if p, ok := findProgram(number); ok {
		return p.names[0]
	}
	return strconv.FormatUint(uint64(number), 10)
}

// MethodName names a procedure in spans and metrics, such as "nfs3/READ".
func MethodName(program, version, procedure uint32) string {
	if program == testprog.Program {
		return testprog.MethodName(program, version, procedure)
	}
	return nfsbind.MethodName(program, version, procedure)
}

// UsualVersion returns the version that a program usually has, or 0 if it is not known.
func UsualVersion(number uint32) uint32 {
	p, _ := findProgram(number)
	return p.version
}
