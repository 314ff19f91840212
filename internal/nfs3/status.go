package nfs3

import "fmt"

// A Status is an nfsstat3. Any but 0 is an error.
type Status uint32

// The statuses that callers act on. MOUNT uses the same numbers.
const (
	ErrNoEnt   Status = 2
	ErrIO      Status = 5
	ErrAccess  Status = 13
	ErrIsDir   Status = 21
	ErrNoSpace Status = 28
	ErrStale   Status = 70
	ErrJukebox Status = 10008
)

var statuses = map[Status]struct{ name, text string }{
	1:          {"PERM", "operation not permitted"},
	ErrNoEnt:   {"NOENT", "no such file or directory"},
	ErrIO:      {"IO", "input/output error on the server"},
	6:          {"NXIO", "no such device or address"},
	ErrAccess:  {"ACCES", "permission denied"},
	17:         {"EXIST", "file exists"},
	18:         {"XDEV", "cross-device link"},
	19:         {"NODEV", "no such device"},
	20:         {"NOTDIR", "not a directory"},
	ErrIsDir:   {"ISDIR", "is a directory"},
	22:         {"INVAL", "invalid argument"},
	27:         {"FBIG", "file too large"},
	ErrNoSpace: {"NOSPC", "no space left on the server"},
	30:         {"ROFS", "read-only file system"},
	31:         {"MLINK", "too many links"},
	63:         {"NAMETOOLONG", "name too long"},
	66:         {"NOTEMPTY", "directory not empty"},
	69:         {"DQUOT", "quota exceeded"},
	ErrStale:   {"STALE", "the file is gone, or no longer exported"},
	71:         {"REMOTE", "the file is on another server"},
	10001:      {"BADHANDLE", "bad file handle"},
	10002:      {"NOT_SYNC", "the file has changed"},
	10003:      {"BAD_COOKIE", "the directory has changed"},
	10004:      {"NOTSUPP", "operation not supported"},
	10005:      {"TOOSMALL", "buffer too small"},
	10006:      {"SERVERFAULT", "fault in the server"},
	10007:      {"BADTYPE", "file type not supported"},
	ErrJukebox: {"JUKEBOX", "the server keeps asking to try again later"},
}

func (s Status) Error() string { return s.describe("NFS3ERR_") }

func (s Status) describe(prefix string) string {
	if known, ok := statuses[s]; ok {
		return fmt.Sprintf("%s (%s%s)", known.text, prefix, known.name)
	}
	return fmt.Sprintf("unknown status %d", uint32(s))
}
