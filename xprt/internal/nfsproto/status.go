package nfsproto

import "syscall"

// The statuses: nfsstat3, mountstat3 and nfsstat4 agree wherever they overlap.
// Version 3 has those up to ErrDelay, which it calls JUKEBOX. ErrNoDev, ErrRemote
// and ErrNotSync are its alone.
const (
	OK                    = 0
	ErrPerm               = 1
	ErrNoEnt              = 2
	ErrIO                 = 5
	ErrNXIO               = 6
	ErrAccess             = 13
	ErrExist              = 17
	ErrXDev               = 18
	ErrNoDev              = 19
	ErrNotDir             = 20
	ErrIsDir              = 21
	ErrInval              = 22
	ErrFBig               = 27
	ErrNoSpace            = 28
	ErrROFS               = 30
	ErrMLink              = 31
	ErrNameTooLong        = 63
	ErrNotEmpty           = 66
	ErrDQuot              = 69
	ErrStale              = 70
	ErrRemote             = 71
	ErrBadHandle          = 10001
	ErrNotSync            = 10002
	ErrBadCookie          = 10003
	ErrNotSupp            = 10004
	ErrTooSmall           = 10005
	ErrServerFault        = 10006
	ErrBadType            = 10007
	ErrDelay              = 10008
	ErrSame               = 10009
	ErrDenied             = 10010
	ErrExpired            = 10011
	ErrLocked             = 10012
	ErrGrace              = 10013
	ErrHandleExpired      = 10014
	ErrShareDenied        = 10015
	ErrWrongSec           = 10016
	ErrClientIDInUse      = 10017
	ErrResource           = 10018
	ErrMoved              = 10019
	ErrNoFileHandle       = 10020
	ErrMinorVersMismatch  = 10021
	ErrStaleClientID      = 10022
	ErrStaleStateID       = 10023
	ErrOldStateID         = 10024
	ErrBadStateID         = 10025
	ErrBadSeqID           = 10026
	ErrNotSame            = 10027
	ErrLockRange          = 10028
	ErrSymlink            = 10029
	ErrRestoreFH          = 10030
	ErrLeaseMoved         = 10031
	ErrAttrNotSupp        = 10032
	ErrNoGrace            = 10033
	ErrReclaimBad         = 10034
	ErrReclaimConflict    = 10035
	ErrBadXDR             = 10036
	ErrLocksHeld          = 10037
	ErrOpenMode           = 10038
	ErrBadOwner           = 10039
	ErrBadChar            = 10040
	ErrBadName            = 10041
	ErrBadRange           = 10042
	ErrLockNotSupp        = 10043
	ErrOpIllegal          = 10044
	ErrDeadlock           = 10045
	ErrFileOpen           = 10046
	ErrAdminRevoked       = 10047
	ErrCallbackPathDown   = 10048
	ErrBadIOMode          = 10049
	ErrBadLayout          = 10050
	ErrBadSessionDigest   = 10051
	ErrBadSession         = 10052
	ErrBadSlot            = 10053
	ErrCompleteAlready    = 10054
	ErrConnNotBound       = 10055
	ErrDelegAlreadyWanted = 10056
	ErrBackChanBusy       = 10057
	ErrLayoutTryLater     = 10058
	ErrLayoutUnavailable  = 10059
	ErrNoMatchingLayout   = 10060
	ErrRecallConflict     = 10061
	ErrUnknownLayoutType  = 10062
	ErrSeqMisordered      = 10063
	ErrSequencePos        = 10064
	ErrReqTooBig          = 10065
	ErrRepTooBig          = 10066
	ErrRepTooBigToCache   = 10067
	ErrRetryUncachedRep   = 10068
	ErrUnsafeCompound     = 10069
	ErrTooManyOps         = 10070
	ErrOpNotInSession     = 10071
	ErrHashAlgUnsupp      = 10072
	ErrClientIDBusy       = 10074
	ErrPNFSIOHole         = 10075
	ErrSeqFalseRetry      = 10076
	ErrBadHighSlot        = 10077
	ErrDeadSession        = 10078
	ErrEncrAlgUnsupp      = 10079
	ErrPNFSNoLayout       = 10080
	ErrNotOnlyOp          = 10081
	ErrWrongCred          = 10082
	ErrWrongType          = 10083
	ErrDirDelegUnavail    = 10084
	ErrRejectDeleg        = 10085
	ErrReturnConflict     = 10086
	ErrDelegRevoked       = 10087
	ErrPartnerNotSupp     = 10088
	ErrPartnerNoAuth      = 10089
	ErrUnionNotSupp       = 10090
	ErrOffloadDenied      = 10091
	ErrWrongLFS           = 10092
	ErrBadLabel           = 10093
	ErrOffloadNoReqs      = 10094
	ErrNoXattr            = 10095
	ErrXattrTooBig        = 10096
)

var statuses = map[uint32]struct {
	name  string
	errno syscall.Errno
}{
	ErrPerm:               {"PERM", syscall.EPERM},
	ErrNoEnt:              {"NOENT", syscall.ENOENT},
	ErrIO:                 {"IO", syscall.EIO},
	ErrNXIO:               {"NXIO", syscall.ENXIO},
	ErrAccess:             {"ACCESS", syscall.EACCES},
	ErrExist:              {"EXIST", syscall.EEXIST},
	ErrXDev:               {"XDEV", syscall.EXDEV},
	ErrNoDev:              {"NODEV", syscall.ENODEV},
	ErrNotDir:             {"NOTDIR", syscall.ENOTDIR},
	ErrIsDir:              {"ISDIR", syscall.EISDIR},
	ErrInval:              {"INVAL", syscall.EINVAL},
	ErrFBig:               {"FBIG", syscall.EFBIG},
	ErrNoSpace:            {"NOSPC", syscall.ENOSPC},
	ErrROFS:               {"ROFS", syscall.EROFS},
	ErrMLink:              {"MLINK", syscall.EMLINK},
	ErrNameTooLong:        {"NAMETOOLONG", syscall.ENAMETOOLONG},
	ErrNotEmpty:           {"NOTEMPTY", syscall.ENOTEMPTY},
	ErrDQuot:              {"DQUOT", syscall.EDQUOT},
	ErrStale:              {"STALE", syscall.ESTALE},
	ErrRemote:             {"REMOTE", syscall.EREMOTE},
	ErrBadHandle:          {"BADHANDLE", syscall.ESTALE},
	ErrNotSync:            {"NOT_SYNC", 0},
	ErrBadCookie:          {"BAD_COOKIE", 0},
	ErrNotSupp:            {"NOTSUPP", syscall.ENOTSUP},
	ErrTooSmall:           {"TOOSMALL", 0},
	ErrServerFault:        {"SERVERFAULT", syscall.EIO},
	ErrBadType:            {"BADTYPE", syscall.ENOTSUP},
	ErrDelay:              {"DELAY", syscall.EAGAIN},
	ErrSame:               {"SAME", 0},
	ErrDenied:             {"DENIED", syscall.EAGAIN},
	ErrExpired:            {"EXPIRED", 0},
	ErrLocked:             {"LOCKED", syscall.EBUSY},
	ErrGrace:              {"GRACE", syscall.EAGAIN},
	ErrHandleExpired:      {"FHEXPIRED", syscall.ESTALE},
	ErrShareDenied:        {"SHARE_DENIED", syscall.EBUSY},
	ErrWrongSec:           {"WRONGSEC", syscall.EACCES},
	ErrClientIDInUse:      {"CLID_INUSE", 0},
	ErrResource:           {"RESOURCE", 0},
	ErrMoved:              {"MOVED", syscall.EREMOTE},
	ErrNoFileHandle:       {"NOFILEHANDLE", 0},
	ErrMinorVersMismatch:  {"MINOR_VERS_MISMATCH", syscall.ENOTSUP},
	ErrStaleClientID:      {"STALE_CLIENTID", 0},
	ErrStaleStateID:       {"STALE_STATEID", 0},
	ErrOldStateID:         {"OLD_STATEID", 0},
	ErrBadStateID:         {"BAD_STATEID", 0},
	ErrBadSeqID:           {"BAD_SEQID", 0},
	ErrNotSame:            {"NOT_SAME", 0},
	ErrLockRange:          {"LOCK_RANGE", 0},
	ErrSymlink:            {"SYMLINK", syscall.EINVAL},
	ErrRestoreFH:          {"RESTOREFH", 0},
	ErrLeaseMoved:         {"LEASE_MOVED", 0},
	ErrAttrNotSupp:        {"ATTRNOTSUPP", syscall.ENOTSUP},
	ErrNoGrace:            {"NO_GRACE", 0},
	ErrReclaimBad:         {"RECLAIM_BAD", 0},
	ErrReclaimConflict:    {"RECLAIM_CONFLICT", 0},
	ErrBadXDR:             {"BADXDR", 0},
	ErrLocksHeld:          {"LOCKS_HELD", 0},
	ErrOpenMode:           {"OPENMODE", syscall.EACCES},
	ErrBadOwner:           {"BADOWNER", syscall.EINVAL},
	ErrBadChar:            {"BADCHAR", syscall.EINVAL},
	ErrBadName:            {"BADNAME", syscall.EINVAL},
	ErrBadRange:           {"BAD_RANGE", 0},
	ErrLockNotSupp:        {"LOCK_NOTSUPP", syscall.ENOTSUP},
	ErrOpIllegal:          {"OP_ILLEGAL", 0},
	ErrDeadlock:           {"DEADLOCK", syscall.EDEADLK},
	ErrFileOpen:           {"FILE_OPEN", syscall.EBUSY},
	ErrAdminRevoked:       {"ADMIN_REVOKED", 0},
	ErrCallbackPathDown:   {"CB_PATH_DOWN", 0},
	ErrBadIOMode:          {"BADIOMODE", 0},
	ErrBadLayout:          {"BADLAYOUT", 0},
	ErrBadSessionDigest:   {"BAD_SESSION_DIGEST", 0},
	ErrBadSession:         {"BADSESSION", 0},
	ErrBadSlot:            {"BADSLOT", 0},
	ErrCompleteAlready:    {"COMPLETE_ALREADY", 0},
	ErrConnNotBound:       {"CONN_NOT_BOUND_TO_SESSION", 0},
	ErrDelegAlreadyWanted: {"DELEG_ALREADY_WANTED", 0},
	ErrBackChanBusy:       {"BACK_CHAN_BUSY", 0},
	ErrLayoutTryLater:     {"LAYOUTTRYLATER", 0},
	ErrLayoutUnavailable:  {"LAYOUTUNAVAILABLE", 0},
	ErrNoMatchingLayout:   {"NOMATCHING_LAYOUT", 0},
	ErrRecallConflict:     {"RECALLCONFLICT", 0},
	ErrUnknownLayoutType:  {"UNKNOWN_LAYOUTTYPE", 0},
	ErrSeqMisordered:      {"SEQ_MISORDERED", 0},
	ErrSequencePos:        {"SEQUENCE_POS", 0},
	ErrReqTooBig:          {"REQ_TOO_BIG", 0},
	ErrRepTooBig:          {"REP_TOO_BIG", 0},
	ErrRepTooBigToCache:   {"REP_TOO_BIG_TO_CACHE", 0},
	ErrRetryUncachedRep:   {"RETRY_UNCACHED_REP", 0},
	ErrUnsafeCompound:     {"UNSAFE_COMPOUND", 0},
	ErrTooManyOps:         {"TOO_MANY_OPS", 0},
	ErrOpNotInSession:     {"OP_NOT_IN_SESSION", 0},
	ErrHashAlgUnsupp:      {"HASH_ALG_UNSUPP", 0},
	ErrClientIDBusy:       {"CLIENTID_BUSY", 0},
	ErrPNFSIOHole:         {"PNFS_IO_HOLE", 0},
	ErrSeqFalseRetry:      {"SEQ_FALSE_RETRY", 0},
	ErrBadHighSlot:        {"BAD_HIGH_SLOT", 0},
	ErrDeadSession:        {"DEADSESSION", 0},
	ErrEncrAlgUnsupp:      {"ENCR_ALG_UNSUPP", 0},
	ErrPNFSNoLayout:       {"PNFS_NO_LAYOUT", 0},
	ErrNotOnlyOp:          {"NOT_ONLY_OP", 0},
	ErrWrongCred:          {"WRONG_CRED", 0},
	ErrWrongType:          {"WRONG_TYPE", syscall.EINVAL},
	ErrDirDelegUnavail:    {"DIRDELEG_UNAVAIL", 0},
	ErrRejectDeleg:        {"REJECT_DELEG", 0},
	ErrReturnConflict:     {"RETURNCONFLICT", 0},
	ErrDelegRevoked:       {"DELEG_REVOKED", 0},
	ErrPartnerNotSupp:     {"PARTNER_NOTSUPP", 0},
	ErrPartnerNoAuth:      {"PARTNER_NO_AUTH", 0},
	ErrUnionNotSupp:       {"UNION_NOTSUPP", syscall.ENOTSUP},
	ErrOffloadDenied:      {"OFFLOAD_DENIED", 0},
	ErrWrongLFS:           {"WRONG_LFS", 0},
	ErrBadLabel:           {"BADLABEL", 0},
	ErrOffloadNoReqs:      {"OFFLOAD_NO_REQS", 0},
	ErrNoXattr:            {"NOXATTR", 0},
	ErrXattrTooBig:        {"XATTR2BIG", syscall.E2BIG},
}

// A Protocol is what a status's name depends on. Its value is that name's prefix.
type Protocol string

// The protocols that have statuses.
const (
	NFS3   Protocol = "NFS3ERR_"
	NFS4   Protocol = "NFS4ERR_"
	Mount3 Protocol = "MNT3ERR_"
)

// StatusName returns the name that the protocol's RFC gives an error, such as
// "NFS3ERR_JUKEBOX", or "" for OK and for a number that is unknown.
func (p Protocol) StatusName(status uint32) string {
	name := statuses[status].name
	switch {
	case name == "":
		return ""
	case status == ErrDelay && p == NFS3:
		name = "JUKEBOX"
	case status == ErrAccess && p != NFS4:
		name = "ACCES"
	}
	return string(p) + name
}

// Errno returns the errno that means what a status does, or 0 if there is none.
func Errno(status uint32) syscall.Errno { return statuses[status].errno }

// StatusOf returns the status that means what an errno does, or ErrIO if there
// is none. It returns only statuses that version 3 has too.
func StatusOf(errno syscall.Errno) uint32 {
	if status, ok := byErrno[errno]; ok {
		return status
	}
	return ErrIO
}

var byErrno = func() map[syscall.Errno]uint32 {
	// These errnos have no status of their own, or have several.
	m := map[syscall.Errno]uint32{
		syscall.ENODEV:  ErrNXIO,
		syscall.ELOOP:   ErrInval,
		syscall.E2BIG:   ErrFBig,
		syscall.ETXTBSY: ErrAccess,
		syscall.EBUSY:   ErrAccess,
		syscall.ENOSYS:  ErrNotSupp,
		syscall.ENOTSUP: ErrNotSupp,
		syscall.EAGAIN:  ErrDelay,
		syscall.ENOMEM:  ErrDelay,
		syscall.EMFILE:  ErrDelay,
		syscall.ENFILE:  ErrDelay,
	}
	m[syscall.EOPNOTSUPP] = ErrNotSupp // On Linux it equals ENOTSUP, so the literal cannot have both.
	for status, s := range statuses {
		if status <= ErrStale && status != ErrNoDev {
			m[s.errno] = status
		}
	}
	return m
}()
