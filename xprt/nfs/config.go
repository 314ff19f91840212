package nfs

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"net/netip"
	"path"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

// A Conn carries a mount's calls. An [xprt.Client] is one. Another kind must keep the
// contract of [xprt.Call], above all its BeforeSend and Settled.
type Conn = xprt.RoundTripper

// Config holds a mount's settings. A zero field means its default. An option in
// the URL overrides its field.
type Config struct {
	// Version is "3" or "4.1". The default is 4.1, whose sessions run each change
	// once. It is 3 if only that has the directory, or if its path means another
	// directory in 4.1. In a URL: vers=4.1.
	Version string

	// TCP sends the calls over TCP, by default to port 2049, and from a reserved
	// port if this process may have one. In a URL: proto=tcp or proto=rdma.
	TCP bool

	// MountPort is the TCP port of version 3's MOUNT service. By default rpcbind
	// is asked. In a URL: mountport=20048.
	MountPort uint16

	// Cred is the AUTH_SYS credential of the calls. The default is [ProcessCred].
	// In a URL: uid=1000 and gid=100.
	Cred *oncrpc.AuthSys

	// Umask has the permission bits to clear in new files and directories. The
	// default is 0o022, whatever the process's umask is.
	Umask *fs.FileMode

	// Timeout bounds each RPC, of which one operation may make many; its context
	// bounds the whole. It includes reconnecting, and waiting for a server that
	// answers DELAY, JUKEBOX or GRACE. The default is 3 minutes, which outlasts the
	// usual grace time after a restart. A negative value means none.
	Timeout time.Duration

	// DoubtTime is how long the server is taken to go on with a change of version 3
	// whose connection was lost. For so long, later changes to the same bytes or the
	// same name wait, and so does Unmount. The default is 10 s. A negative value
	// means none, which is safe if the server's reply cache knows every repeat.
	DoubtTime time.Duration

	// BlockSize is the most bytes in a READ or WRITE, within the server's limit
	// and 1 MiB. The default is what the server prefers. In a URL: rsize and wsize.
	BlockSize int

	// Depth is how many calls one large transfer keeps in flight, up to 1024. The
	// default, for each connection, is 4 MiB of them, but from 4 to 32.
	Depth int

	// Provider makes the RDMA connections, and the buffers of [File.ReadFrom] and
	// [File.WriteTo]. The default is provider.Auto().
	Provider verbs.Provider

	// Source is the local address to dial from. By default the route decides. If
	// Provider is set, RDMA follows that provider's own setting, and Source
	// applies only to TCP: MOUNT, rpcbind and proto=tcp.
	Source netip.Addr

	// Transport has the settings of the connections, such as their number and
	// their telemetry. By default there is no limit on Reconnects, and spans have
	// NFS's names. In a URL, nconnect=4 sets its Connections.
	Transport xprt.Config

	// Conn, if set, carries the NFS calls, and nothing is dialled but MOUNT. The
	// caller closes it, after the FS.
	Conn Conn
}

const (
	defaultTimeout = 3 * time.Minute
	defaultDoubt   = 10 * time.Second
	maxDepth       = 1024
)

// settings are a URL and a Config in one, with the defaults filled in.
type settings struct {
	Config
	host, port          string
	dir                 string // clean and absolute
	readSize, writeSize int
}

func newSettings(rawURL string, cfg *Config) (*settings, error) {
	s := new(settings)
	if cfg != nil {
		s.Config = *cfg
	}
	err := s.parseURL(rawURL)
	switch {
	case err != nil:
	case s.BlockSize < 0:
		err = fmt.Errorf("BlockSize is %d", s.BlockSize)
	case s.Depth < 0 || s.Depth > maxDepth:
		err = fmt.Errorf("Depth is %d; it must be from 0 to %d", s.Depth, maxDepth) //nolint:staticcheck // It starts with a field's name.
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", fs.ErrInvalid, err)
	}
	switch {
	case s.port != "":
	case s.TCP:
		s.port = address.TCPPort
	default:
		s.port = address.RDMAPort
	}
	s.DoubtTime = max(cmp.Or(s.DoubtTime, defaultDoubt), 0)
	s.Umask = cmp.Or(s.Umask, new(fs.FileMode(0o022)))
	s.Timeout = max(cmp.Or(s.Timeout, defaultTimeout), 0)
	s.Transport.Reconnects = cmp.Or(s.Transport.Reconnects, xprt.ReconnectForever)
	if t := &s.Transport.Telemetry; t.MethodName == nil && t.OperationName == nil {
		t.MethodName, t.OperationName = nfsbind.MethodName, nfsbind.OperationName
	}
	return s, nil
}

// parseURL lays the URL over the Config.
func (s *settings) parseURL(rawURL string) error {
	r, err := address.ParseRemote(rawURL)
	if err != nil {
		return err
	}
	if s.Version, err = address.Version(cmp.Or(r.Version, s.Version)); err != nil {
		return err
	}
	if s.Version == "4.2" || cmp.Or(r.Sec, "sys") != "sys" || cmp.Or(r.XprtSec, "none") != "none" || r.Servers != nil || r.Sources != nil {
		return fmt.Errorf("vers=4.2, sec, xprtsec, remoteports and localports: %w", statusNotSupp)
	}
	s.host, s.port, s.dir = r.Host, r.Port, path.Clean(r.Path)
	if r.Proto != "" {
		s.TCP = r.Proto == "tcp"
	}
	s.MountPort = cmp.Or(r.MountPort, s.MountPort)
	s.Transport.Connections = cmp.Or(r.Connections, s.Transport.Connections)
	s.readSize, s.writeSize = cmp.Or(r.ReadSize, s.BlockSize), cmp.Or(r.WriteSize, s.BlockSize)

	cred := *cmp.Or(s.Cred, ProcessCred())
	if r.UID != nil {
		cred.UID = *r.UID
	}
	if r.GID != nil {
		cred.GID, cred.GIDs = *r.GID, nil
	}
	s.Cred = &cred
	return checkPath(s.dir)
}

// withTimeout bounds a step that is not one call of the transport's.
func (s *settings) withTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	if s.Timeout == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, s.Timeout)
}

// A plan is how large transfers in one direction are cut up.
type plan struct {
	block int // bytes in a call
	depth int // calls in flight
}

func (s *settings) plan(asked int, sizes blockSizes) plan {
	// A NIC must pin what is in flight, and this is half the usual limit on locked memory.
	const inFlight, page = 4 << 20, 4096
	most := min(cmp.Or(sizes.most, sizes.preferred, defaultBlock), maxBlock)
	if most > page {
		most -= most % page
	}
	block := int(min(cmp.Or(uint64(asked), sizes.preferred, most), most))
	depth := min(max(inFlight/block, 4), 32) * max(s.Transport.Connections, 1)
	return plan{block, cmp.Or(s.Depth, min(depth, maxDepth))}
}
