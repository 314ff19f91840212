// Package nfstest tests NFS clients. It has a server of versions 3 and 4.1 in
// memory, whose answers a test can bend, and the tests that package nfs must pass
// against any server.
package nfstest

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/drc"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// Export is the directory that can be mounted, in both versions.
const Export = "/export"

// BlockSize is what version 3 prefers for READ and WRITE, and the most in version
// 4.1. Version 3 allows twice as much.
const BlockSize = 8192

// A Status is an NFS status.
type Status uint32

// The statuses that the server gives, and that tests make it give.
const (
	NoEnt        Status = 2
	IO           Status = 5
	Access       Status = 13
	Exist        Status = 17
	NotDir       Status = 20
	IsDir        Status = 21
	Inval        Status = 22
	NoSpace      Status = 28
	NotEmpty     Status = 66
	Stale        Status = 70
	NotSupp      Status = 10004
	Delay        Status = 10008
	Grace        Status = 10013
	ConnNotBound Status = 10055

	// ProcUnavail is no NFS status: it makes version 3 lack the procedure.
	ProcUnavail Status = 1 << 31
)

// Faults bend a server's answers.
type Faults struct {
	// Before runs ahead of the nth operation of a name, such as "READ", counted
	// from 1. It returns a status to fail the operation with, or 0. It may block,
	// and may use the Server. Version 4.1's OPEN is called "CREATE" if it makes
	// a file, and its CREATE "MAKE".
	Before func(op string, n int) Status

	// After is like Before, but runs once the operation has, ahead of its reply.
	After func(op string, n int)

	// NoCache leaves version 3 without a reply cache. Otherwise that of TCP knows
	// a repeat only from the same port.
	NoCache bool

	// Exports, if set, is what MOUNT lists.
	Exports []string

	// MaxIO cuts each READ and WRITE short. A negative value cuts them to nothing.
	MaxIO int

	// Lazy answers every WRITE as unstable, and Eager as stable, whatever was asked.
	Lazy, Eager bool

	// Terse leaves out all that version 3 makes optional, and never says that a file has ended.
	Terse bool

	// Restless gives every file a new modification time whenever it is asked.
	Restless bool

	// Forgetful makes all handles stale at a restart.
	Forgetful bool

	// Circular lists a directory's entries round and round.
	Circular bool

	// Only, unless it is 0, is the one major version that the server has.
	Only uint32

	// Mount, if set, says which directory MNT gives for a path: one below the
	// export, which is itself ".", or "" to refuse. No exports are then listed.
	Mount func(path string) string

	// FreshHandles never gives the same handle twice.
	FreshHandles bool

	// Flavors is what MNT and SECINFO return. Version 4.1 refuses the others.
	Flavors []uint32

	// NoAnonymous refuses the anonymous state ID, and NoGrace every claim after a restart.
	NoAnonymous, NoGrace bool

	// Slots, unless it is 0, is how many slots a session keeps once it is in use.
	Slots uint32

	// Verifies refuses a listing's cookie once the directory has changed.
	Verifies bool
}

// AnyPath is a [Faults.Mount] that gives the export whatever the path, as go-nfs does.
func AnyPath(string) string { return "." }

// OnlyExport is a [Faults.Mount] that refuses every path but the export's own.
func OnlyExport(path string) string { return map[string]string{Export: "."}[path] }

// A Cred is a caller's identity.
type Cred struct{ Flavor, UID, GID uint32 }

// A Server serves until its test ends.
type Server struct {
	Addr      netip.AddrPort // of NFS over RDMA
	MountPort uint16         // of MOUNT, and of NFS over TCP

	faults Faults
	rdma   *xprt.Server
	tcp    *cuttableListener

	mu       sync.Mutex
	tree     tree
	calls    map[string]int
	mounts   int
	cred     Cred
	clients  map[string]*client
	sessions map[string]*session
	lastID   uint64
	opens    map[string]*open
}

// Start serves at a loopback address, over p and over TCP.
func Start(t testing.TB, p verbs.Provider, host netip.Addr, faults Faults) *Server {
	t.Helper()
	s := &Server{faults: faults, calls: map[string]int{}, clients: map[string]*client{}, sessions: map[string]*session{}, opens: map[string]*open{}}
	s.tree.init(&s.faults)
	addr := netip.AddrPortFrom(host, 0).String()
	tcp, err := net.Listen("tcp", addr)
	if err != nil {
		t.Fatal(err)
	}
	rdma, err := xprt.Listen(t.Context(), p, addr)
	if err != nil {
		tcp.Close()
		t.Fatal(err)
	}
	s.Addr, s.MountPort = rdma.Info().LocalAddr, tcp.Addr().(*net.TCPAddr).AddrPort().Port()

	s.tcp = &cuttableListener{Listener: tcp}
	s.rdma = &xprt.Server{Handler: drc.New(s, &drc.Config{Filter: changes3}), InlineSize: BlockSize} // so that a whole block takes a chunk
	tcpServer := &stream.Server{Handler: &portCache{handler: s}}
	if faults.NoCache {
		s.rdma.Handler, tcpServer.Handler = s, s
	}
	var wg sync.WaitGroup
	wg.Go(func() { _ = s.rdma.Serve(rdma) }) // until Close
	wg.Go(func() { _ = tcpServer.Serve(s.tcp) })
	t.Cleanup(func() {
		s.rdma.Close()
		tcpServer.Close()
		wg.Wait()
	})
	return s
}

// URL names a directory of the server, over RDMA. An empty version is left to be negotiated.
func (s *Server) URL(dir, version string) string {
	return fmt.Sprintf("nfs://%v%s?mountport=%d&vers=%s", s.Addr, dir, s.MountPort, version)
}

// TCPURL is URL over TCP.
func (s *Server) TCPURL(dir, version string) string {
	return fmt.Sprintf("nfs://%v%s?proto=tcp&mountport=%d&vers=%s", s.tcp.Addr(), dir, s.MountPort, version)
}

// SetFile stores a file at a path below the export, and makes its directories.
func (s *Server) SetFile(name string, data []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := s.tree.reach(strings.Split(name, "/"), typeRegular)
	n.data, n.stable = slices.Clone(data), slices.Clone(data)
	s.tree.touch(n)
}

// SetEntry puts an empty file in the export, under a name that is taken as it is.
func (s *Server) SetEntry(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tree.reach([]string{name}, typeRegular)
}

// SetLink stores a symbolic link, as SetFile does a file.
func (s *Server) SetLink(name, target string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tree.reach(strings.Split(name, "/"), typeSymlink).data = []byte(target)
}

// File returns what of a file would survive a restart.
func (s *Server) File(name string) (data []byte, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := s.tree.export
	for part := range strings.SplitSeq(name, "/") {
		if n = n.entries[part]; n == nil {
			return nil, false
		}
	}
	return slices.Clone(n.stable), true
}

// Restart loses the data that is not committed, and the sessions.
func (s *Server) Restart() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tree.restart()
	clear(s.clients)
	clear(s.sessions)
	s.revoke(nil)
}

// Cut ends the connections.
func (s *Server) Cut() {
	s.tcp.cut()
	for _, c := range s.rdma.Conns() {
		c.Close()
	}
}

// Calls counts the operations of a name. "NFS" counts all calls, and "MISORDERED"
// those that broke the order of their slot.
func (s *Server) Calls(op string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.calls[op]
}

// Mounts counts what clients have not ended: MNT calls, client IDs and sessions.
func (s *Server) Mounts() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.mounts + len(s.clients) + len(s.sessions)
}

// Cred is that of the latest NFS call.
func (s *Server) Cred() Cred {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.cred
}

// before counts an operation and runs the test's hook, with s.mu released meanwhile.
func (s *Server) before(op string) Status {
	s.calls[op]++
	if s.faults.Before == nil {
		return 0
	}
	n := s.calls[op]
	s.mu.Unlock()
	defer s.mu.Lock()
	return s.faults.Before(op, n)
}

// after runs the test's other hook, as before does.
func (s *Server) after(op string) {
	if s.faults.After != nil {
		n := s.calls[op]
		s.mu.Unlock()
		defer s.mu.Lock()
		s.faults.After(op, n)
	}
}

// ServeRPC answers a call of NFS or of MOUNT.
func (s *Server) ServeRPC(_ context.Context, req *xprt.Request, resp *xprt.Response) {
	const nfsProgram, mountProgram = 100003, 100005
	var header rpcmsg.Call
	at, err := header.Parse(req.Msg)
	if err != nil {
		return
	}
	c := &call{req: req, resp: resp, args: req.Msg[at:]}
	resp.Msg = rpcmsg.AppendAccepted(resp.Msg, header.XID, rpcmsg.Success)
	s.mu.Lock()
	defer s.mu.Unlock()
	if header.Program == nfsProgram {
		s.cred = parseCred(header.Cred)
		c.flavor = header.Cred.Flavor
		s.calls["NFS"]++
	}
	stat, low, high := uint32(rpcmsg.Success), cmp.Or(s.faults.Only, 3), cmp.Or(s.faults.Only, 4)
	switch {
	case header.Program == mountProgram && req.Conn == nil: // It is only on TCP.
		s.serveMount(c, header.Procedure)
	case header.Program != nfsProgram:
		stat = rpcmsg.ProgUnavail
	case header.Version < low || header.Version > high:
		stat = rpcmsg.ProgMismatch
	case header.Procedure == 0:
	case header.Version == 4:
		s.serve4(c)
	case s.serve3(c, header.Procedure) == ProcUnavail:
		stat = rpcmsg.ProcUnavail
	}
	if stat != rpcmsg.Success {
		resp.Msg = (&rpcmsg.Reply{XID: header.XID, Stat: stat, Low: low, High: high}).Append(resp.Msg[:0])
	}
}

func parseCred(auth rpcmsg.Auth) Cred {
	if auth.Flavor != rpcmsg.AuthSys {
		return Cred{Flavor: auth.Flavor}
	}
	c := &call{args: auth.Body}
	c.word()
	c.string()
	return Cred{auth.Flavor, c.word(), c.word()}
}

func (s *Server) serveMount(c *call, procedure uint32) {
	const mnt, umnt, export = 1, 3, 5
	switch procedure {
	case mnt:
		mount := s.faults.Mount
		if mount == nil {
			mount = OnlyExport
		}
		dir := s.tree.export
		if name := mount(c.string()); name != "." {
			dir = dir.entries[name]
		}
		if dir == nil {
			c.put(uint32(Access))
			return
		}
		s.mounts++
		c.put(0)
		c.putString(s.tree.handle(dir))
		c.put(uint32(len(s.faults.Flavors)))
		c.put(s.faults.Flavors...)
	case umnt:
		s.mounts--
	case export:
		exports := s.faults.Exports
		if exports == nil && s.faults.Mount == nil {
			exports = []string{Export, "/private\x1b[2J"}
		}
		for _, dir := range exports {
			c.put(1)
			c.putString(dir)
			c.put(0)
		}
		c.put(0)
	}
}
