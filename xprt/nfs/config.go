package nfs

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"path"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

// A Conn carries a mount's calls. An [xprt.Client] is one. Another kind must keep the
// contract of [xprt.Call], above all its BeforeSend and Settled.
type Conn = xprt.RoundTripper

// Config holds a mount's settings. A zero field means its default. An option in
// the URL overrides its field.
type Config struct {
	// Version is "3", "4.1" or "4.2". The default is 4.1, whose sessions run each change
	// once. It is 3 if only that has the directory, or if its path means another
	// directory in 4.1. A mount of 4.1 still uses 4.2 for extended attributes and
	// holes, if the server has it. In a URL: vers=4.1.
	Version string

	// TCP sends the calls over TCP, by default to port 2049 or else to the one that rpcbind
	// names, and from a reserved port if this process may have one. In a URL: proto=tcp or proto=rdma.
	TCP bool

	// MountPort is the TCP port of version 3's MOUNT service. By default rpcbind
	// is asked. In a URL: mountport=20048.
	MountPort uint16

	// Cred is the AUTH_SYS credential of the calls. The default is [ProcessCred].
	// In a URL: uid=1000 and gid=100.
	Cred *oncrpc.AuthSys

	// Kerberos has the user's tickets, as a *krb5.Initiator does. It is used in place of
	// Cred if the export does not take that, with the strongest service that it does
	// take. The server is nfs@HOST, as the URL has it.
	Kerberos gss.Initiator

	// Security, unless it is zero, has the calls use Kerberos with that service, and
	// never another. In a URL: sec=krb5, krb5i or krb5p; or sec=sys or none.
	Security gss.Service

	// TLS puts the NFS calls inside TLS, and the mount fails without it. That is RFC 9289
	// on TCP, and over RDMA the iwarp provider's, which only this module's servers have.
	// Version 3's MOUNT stays outside. In a URL: xprtsec=tls, which by default trusts the
	// system's roots; mtls, which needs a certificate here; or none.
	TLS *tls.Config

	// Umask has the permission bits to clear in new files and directories. The
	// default is 0o022, whatever the process's umask is.
	Umask *fs.FileMode

	// Timeout bounds each RPC, of which one operation may make many; its context
	// bounds the whole. It includes reconnecting, and waiting for a server that
	// answers DELAY, JUKEBOX or GRACE. The default is 3 minutes, which outlasts the
	// usual grace time after a restart. A negative value means none.
	Timeout time.Duration

	// Waiting, if set, is told why an operation pauses for such a server, ahead of each
	// pause. Many goroutines may call it, and it must not block.
	Waiting func(cause error)

	// DoubtTime is how long the server is taken to go on with a change of version 3
	// whose connection was lost. For so long, later changes to the same bytes or the
	// same name wait, and so does Unmount. The default is 10 s. A negative value
	// means none, which is safe if the server's reply cache knows every repeat.
	DoubtTime time.Duration

	// TrustNames is how long version 3 takes a directory's name to mean what it last did,
	// without asking. That saves a call for each directory in a path, but misses what
	// other clients rename meanwhile. The default is to ask every time.
	TrustNames time.Duration

	// Memory bounds the bytes that all the mount's files hold, half for reading ahead and
	// half for writes that are not yet stable. Past it, each read and write goes to the
	// server. The default is 128 MiB.
	Memory int64

	// BlockSize is the most bytes in a READ or WRITE, within the server's limit
	// and 1 MiB. The default is what the server prefers. In a URL: rsize and wsize.
	BlockSize int

	// Depth is how many calls one large transfer keeps in flight, up to 1024. The
	// default, for each connection, is 4 MiB of them, but from 4 to 32.
	Depth int

	// Provider makes the RDMA connections, and some of the buffers. The default is provider.Auto().
	Provider verbs.Provider

	// Source is the local address to dial from. By default the route decides. If
	// Provider is set, RDMA follows that provider's own setting, and Source
	// applies only to TCP: MOUNT, rpcbind and proto=tcp.
	Source netip.Addr

	// Servers are more addresses that serve the same files as the URL's host, and Sources
	// are local addresses to use in place of Source. They are paired in turn, and the
	// calls are spread over the pairs, though a file's writes keep to one. A pair that
	// fails is left out until it answers again, or for good if it fails in Mount.
	//
	// Version 4.1 spreads its calls only over addresses of one server, which is why the
	// default is 3 if they are of several. Over RDMA, Sources needs Provider to be nil.
	// In a URL: remoteports and localports, as in 192.0.2.1-192.0.2.8~192.0.2.20.
	Servers, Sources []netip.Addr

	// Transport has the settings of the connections, such as their number and
	// their telemetry. By default there is no limit on Reconnects, and spans have
	// NFS's names. In a URL, nconnect=4 sets its Connections.
	Transport xprt.Config

	// TraceNames puts files' names in the spans of operations on them.
	TraceNames bool

	// Wrap, if set, gets each client that Mount dials, and returns what is to carry its
	// calls. It can count them, or keep the client for its Stats.
	Wrap func(*xprt.Client) Conn

	// Conn, if set, carries the NFS calls, and nothing is dialled but MOUNT. That goes to
	// the URL's host, so name the address that Conn leads to. The caller closes Conn,
	// after the FS.
	Conn Conn
}

const (
	defaultTimeout = 3 * time.Minute
	defaultDoubt   = 10 * time.Second
	defaultMemory  = 128 << 20
	maxDepth       = 1024
)

// settings are a URL and a Config in one, with the defaults filled in.
type settings struct {
	Config
	name                string // the host, as it was given
	host, port          string
	dir                 string // clean and absolute
	readSize, writeSize int
	anonymous           bool // sec=none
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
	case s.Memory < 0:
		err = fmt.Errorf("Memory is %d", s.Memory) //nolint:staticcheck // It starts with a field's name.
	case s.Security != 0 && s.Kerberos == nil:
		err = fmt.Errorf("sec=%v needs Config.Kerberos, such as &krb5.Initiator{}", s.Security)
	case len(s.Sources) > 0 && s.Provider != nil && !s.TCP:
		err = errors.New("a Provider has its own source address, so Sources and localports need the default one")
	case len(s.Sources)+len(s.Servers) > 0 && s.Conn != nil:
		err = errors.New("a Conn has its own addresses, so it cannot be used with Servers, Sources, remoteports or localports")
	case s.Depth < 0 || s.Depth > maxDepth:
		err = fmt.Errorf("Depth is %d; it must be from 0 to %d", s.Depth, maxDepth) //nolint:staticcheck // It starts with a field's name.
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", fs.ErrInvalid, err)
	}
	s.DoubtTime = max(cmp.Or(s.DoubtTime, defaultDoubt), 0)
	s.Umask = cmp.Or(s.Umask, new(fs.FileMode(0o022)))
	s.Timeout = max(cmp.Or(s.Timeout, defaultTimeout), 0)
	s.Memory = cmp.Or(s.Memory, defaultMemory)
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
	if err := s.setSecurity(r); err != nil {
		return err
	}
	if r.Servers != nil {
		s.Servers = r.Servers
	}
	if r.Sources != nil {
		s.Sources = r.Sources
	}
	s.name, s.host, s.port, s.dir = r.Host, r.Host, r.Port, path.Clean(r.Path)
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

// setSecurity takes the options sec and xprtsec.
func (s *settings) setSecurity(r address.Remote) (err error) {
	switch r.Sec {
	case "":
	case "sys", "none":
		s.Security, s.Kerberos, s.anonymous = 0, nil, r.Sec == "none"
	default:
		if s.Security, err = gss.ParseService(r.Sec); err != nil {
			return err
		}
	}
	s.TLS, s.Transport.TLS = cmp.Or(s.TLS, s.Transport.TLS), nil
	switch {
	case r.XprtSec == "none", r.XprtSec == "" && s.TLS == nil:
		s.TLS = nil
		return nil
	case s.Conn != nil:
		return errors.New("a Conn has its own TLS or none, so it cannot be used with TLS or xprtsec")
	}
	s.TLS = cmp.Or(s.TLS, new(tls.Config)).Clone()
	s.TLS.ServerName = cmp.Or(s.TLS.ServerName, r.Host) // The server's other addresses must show this name too.
	if r.XprtSec == "mtls" && len(s.TLS.Certificates) == 0 && s.TLS.GetClientCertificate == nil {
		return errors.New("xprtsec=mtls needs a certificate in Config.TLS")
	}
	return nil
}

// withTimeout bounds a step that is not one call of the transport's.
func (s *settings) withTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	if s.Timeout == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, s.Timeout)
}
