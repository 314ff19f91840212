package nfs

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"syscall"

	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

var (
	// ErrDataLost says that the server lost written data before it was stable, and
	// that the data could not be written again. The file must be written anew.
	ErrDataLost = errors.New("the server has restarted, and may have lost data that was not yet stable")

	// ErrLockLost says that the server has dropped a lock of the file's, so another
	// client may have held it since. All that then uses the file's data fails.
	ErrLockLost = errors.New("the server has dropped the file's lock; open the file again")

	// ErrNoMountPort says that rpcbind did not tell where version 3's MOUNT
	// service is. Set [Config.MountPort] to do without rpcbind.
	ErrNoMountPort = errors.New("cannot find the MOUNT service (mountport names its port)")

	errEscapes  = fmt.Errorf("the path leads out of the mounted directory: %w", fs.ErrPermission)
	errNegative = fmt.Errorf("the offset or size is out of range: %w", statusInval)
)

// ErrNoXattr says that a file has no extended attribute of that name.
const ErrNoXattr Status = nfsproto.ErrNoXattr

// A Status is the number with which a server refused an operation: an nfsstat3,
// a mountstat3 or an nfsstat4, which agree wherever they overlap. Find it in an
// error with [errors.As]. It matches the [syscall.Errno] of the same meaning,
// and whatever that matches, such as [fs.ErrNotExist].
type Status uint32

// The statuses that this package gives for a fault that it finds itself.
const (
	statusPerm        Status = nfsproto.ErrPerm
	statusNoEnt       Status = nfsproto.ErrNoEnt
	statusAccess      Status = nfsproto.ErrAccess
	statusExist       Status = nfsproto.ErrExist
	statusNotDir      Status = nfsproto.ErrNotDir
	statusIsDir       Status = nfsproto.ErrIsDir
	statusInval       Status = nfsproto.ErrInval
	statusNameTooLong Status = nfsproto.ErrNameTooLong
	statusNotSupp     Status = nfsproto.ErrNotSupp
	statusBadSession  Status = nfsproto.ErrBadSession
)

// statusTexts words the statuses that a user can meet and that an errno's text
// would not explain, or that some systems word oddly.
var statusTexts = map[Status]string{
	statusNoEnt:                   "no such file or directory",
	statusNotDir:                  "not a directory",
	statusNameTooLong:             "name too long",
	nfsproto.ErrIO:                "input/output error on the server",
	nfsproto.ErrNoSpace:           "no space left on the server",
	nfsproto.ErrStale:             "the file is gone, or no longer exported",
	nfsproto.ErrRemote:            "the file is on another server",
	nfsproto.ErrBadHandle:         "bad file handle",
	nfsproto.ErrBadCookie:         "the directory keeps changing",
	nfsproto.ErrNotSame:           "the directory keeps changing",
	nfsproto.ErrServerFault:       "fault in the server",
	nfsproto.ErrBadType:           "file type not supported",
	nfsproto.ErrDelay:             "the server asks to try again later",
	nfsproto.ErrLocked:            "another client has locked the file",
	nfsproto.ErrGrace:             "the server has restarted, and is still in its grace time",
	nfsproto.ErrHandleExpired:     "the file's handle has expired",
	nfsproto.ErrShareDenied:       "another client has reserved the file",
	nfsproto.ErrWrongSec:          "the export needs another security flavor",
	nfsproto.ErrResource:          "the server is out of resources",
	nfsproto.ErrMoved:             "the file system is on another server",
	nfsproto.ErrMinorVersMismatch: "the server does not have this minor version of NFS version 4",
	nfsproto.ErrStaleClientID:     "the server keeps forgetting this client",
	nfsproto.ErrSymlink:           "is a symbolic link",
	nfsproto.ErrAttrNotSupp:       "attribute not supported",
	nfsproto.ErrBadOwner:          "the server does not take that owner or group as a number",
	nfsproto.ErrBadChar:           "the server does not take a character of the name",
	nfsproto.ErrBadName:           "the server does not take the name",
	nfsproto.ErrFileOpen:          "the file is open",
	nfsproto.ErrBadSession:        "the server keeps forgetting the session",
	nfsproto.ErrRetryUncachedRep:  "the reply was lost, and the server did not keep it",
	nfsproto.ErrWrongType:         "wrong type of file",
	nfsproto.ErrNoXattr:           "no such extended attribute",
}

// Error describes the status, as in "no such file or directory".
func (s Status) Error() string {
	if text, ok := statusTexts[s]; ok {
		return text
	}
	if errno := nfsproto.Errno(uint32(s)); errno != 0 {
		return errno.Error()
	}
	if name := nfsproto.NFS4.StatusName(uint32(s)); name != "" {
		return "the server answers " + strings.TrimPrefix(name, string(nfsproto.NFS4))
	}
	return fmt.Sprintf("NFS status %d", uint32(s))
}

// Is reports whether target is, or is matched by, the status's [syscall.Errno].
func (s Status) Is(target error) bool {
	errno := nfsproto.Errno(uint32(s))
	return errno != 0 && errors.Is(errno, target) || errno == syscall.EINVAL && target == fs.ErrInvalid
}

// A refusal is a Status that came from the server. Its text has the name that
// the protocol's RFC gives it, for looking up.
type refusal struct {
	status   Status
	protocol nfsproto.Protocol
}

func (r refusal) Unwrap() error { return r.status }

func (r refusal) Error() string {
	if name := r.protocol.StatusName(uint32(r.status)); name != "" {
		return fmt.Sprintf("%v (%s)", r.status, name)
	}
	return r.status.Error()
}

// statusOf returns the Status in err, or 0.
func statusOf(err error) Status {
	status, _ := errors.AsType[Status](err)
	return status
}

// isVerdict reports whether err is the server's last word on an operation. If not, it
// only says that time ran out or that the server could not be reached.
func isVerdict(err error) bool {
	status := statusOf(err)
	return status != 0 && status != nfsproto.ErrDelay && status != nfsproto.ErrGrace
}

func badReply(format string, a ...any) error {
	return fmt.Errorf("%w: %s", xprt.ErrBadReply, fmt.Sprintf(format, a...))
}

// mayHaveRun marks the error of a change that the server may have made all the same.
func mayHaveRun(err error) error {
	if err == nil || errors.Is(err, xprt.ErrMayHaveRun) {
		return err
	}
	return fmt.Errorf("%w (%w)", err, xprt.ErrMayHaveRun)
}

// pathError returns nil for a nil err, and leaves a PathError as it is.
func pathError(op, name string, err error) error {
	if _, named := err.(*fs.PathError); named || err == nil {
		return err
	}
	return &fs.PathError{Op: op, Path: name, Err: err}
}
