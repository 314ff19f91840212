// Package nfsproto has what NFS's client, its server and its binding share: the
// numbers and the common types of version 3 and MOUNT (RFC 1813) and of version 4
// (RFC 8881, with RFC 7863, 8276 and 9754), and an XDR cursor that does not allocate.
//
// The numbers are untyped, so that each package can give them a type of its own.
package nfsproto

// The programs.
const (
	ProgramNFS    = 100003
	ProgramMount  = 100005
	ProgramNFSACL = 100227
)

// The procedures of version 3, and version 4's COMPOUND.
const (
	ProcNull        = 0
	ProcGetattr     = 1
	ProcSetattr     = 2
	ProcLookup      = 3
	ProcAccess      = 4
	ProcReadlink    = 5
	ProcRead        = 6
	ProcWrite       = 7
	ProcCreate      = 8
	ProcMkdir       = 9
	ProcSymlink     = 10
	ProcMknod       = 11
	ProcRemove      = 12
	ProcRmdir       = 13
	ProcRename      = 14
	ProcLink        = 15
	ProcReaddir     = 16
	ProcReaddirPlus = 17
	ProcFSStat      = 18
	ProcFSInfo      = 19
	ProcPathconf    = 20
	ProcCommit      = 21

	ProcCompound = 1
)

// ProcNames has the names of version 3's procedures, by number.
var ProcNames = [...]string{
	ProcNull:        "NULL",
	ProcGetattr:     "GETATTR",
	ProcSetattr:     "SETATTR",
	ProcLookup:      "LOOKUP",
	ProcAccess:      "ACCESS",
	ProcReadlink:    "READLINK",
	ProcRead:        "READ",
	ProcWrite:       "WRITE",
	ProcCreate:      "CREATE",
	ProcMkdir:       "MKDIR",
	ProcSymlink:     "SYMLINK",
	ProcMknod:       "MKNOD",
	ProcRemove:      "REMOVE",
	ProcRmdir:       "RMDIR",
	ProcRename:      "RENAME",
	ProcLink:        "LINK",
	ProcReaddir:     "READDIR",
	ProcReaddirPlus: "READDIRPLUS",
	ProcFSStat:      "FSSTAT",
	ProcFSInfo:      "FSINFO",
	ProcPathconf:    "PATHCONF",
	ProcCommit:      "COMMIT",
}

// The procedures of MOUNT.
const (
	MountNull    = 0
	MountMnt     = 1
	MountDump    = 2
	MountUmnt    = 3
	MountUmntAll = 4
	MountExport  = 5
)

// MountNames has the names of MOUNT's procedures, by number.
var MountNames = [...]string{
	MountNull:    "NULL",
	MountMnt:     "MNT",
	MountDump:    "DUMP",
	MountUmnt:    "UMNT",
	MountUmntAll: "UMNTALL",
	MountExport:  "EXPORT",
}

// The operations of a COMPOUND. Version 4.1's begin at BACKCHANNEL_CTL, and 4.2's at ALLOCATE.
const (
	OpAccess             = 3
	OpClose              = 4
	OpCommit             = 5
	OpCreate             = 6
	OpDelegPurge         = 7
	OpDelegReturn        = 8
	OpGetattr            = 9
	OpGetFH              = 10
	OpLink               = 11
	OpLock               = 12
	OpLockT              = 13
	OpLockU              = 14
	OpLookup             = 15
	OpLookupP            = 16
	OpNVerify            = 17
	OpOpen               = 18
	OpOpenAttr           = 19
	OpOpenConfirm        = 20
	OpOpenDowngrade      = 21
	OpPutFH              = 22
	OpPutPubFH           = 23
	OpPutRootFH          = 24
	OpRead               = 25
	OpReaddir            = 26
	OpReadlink           = 27
	OpRemove             = 28
	OpRename             = 29
	OpRenew              = 30
	OpRestoreFH          = 31
	OpSaveFH             = 32
	OpSecInfo            = 33
	OpSetattr            = 34
	OpSetClientID        = 35
	OpSetClientIDConfirm = 36
	OpVerify             = 37
	OpWrite              = 38
	OpReleaseLockOwner   = 39
	OpBackchannelCtl     = 40
	OpBindConnToSession  = 41
	OpExchangeID         = 42
	OpCreateSession      = 43
	OpDestroySession     = 44
	OpFreeStateID        = 45
	OpGetDirDelegation   = 46
	OpGetDeviceInfo      = 47
	OpGetDeviceList      = 48
	OpLayoutCommit       = 49
	OpLayoutGet          = 50
	OpLayoutReturn       = 51
	OpSecInfoNoName      = 52
	OpSequence           = 53
	OpSetSSV             = 54
	OpTestStateID        = 55
	OpWantDelegation     = 56
	OpDestroyClientID    = 57
	OpReclaimComplete    = 58
	OpAllocate           = 59
	OpCopy               = 60
	OpCopyNotify         = 61
	OpDeallocate         = 62
	OpIOAdvise           = 63
	OpLayoutError        = 64
	OpLayoutStats        = 65
	OpOffloadCancel      = 66
	OpOffloadStatus      = 67
	OpReadPlus           = 68
	OpSeek               = 69
	OpWriteSame          = 70
	OpClone              = 71
	OpGetXattr           = 72
	OpSetXattr           = 73
	OpListXattrs         = 74
	OpRemoveXattr        = 75
	OpIllegal            = 10044
)

var opNames = [...]string{
	OpAccess:             "ACCESS",
	OpClose:              "CLOSE",
	OpCommit:             "COMMIT",
	OpCreate:             "CREATE",
	OpDelegPurge:         "DELEGPURGE",
	OpDelegReturn:        "DELEGRETURN",
	OpGetattr:            "GETATTR",
	OpGetFH:              "GETFH",
	OpLink:               "LINK",
	OpLock:               "LOCK",
	OpLockT:              "LOCKT",
	OpLockU:              "LOCKU",
	OpLookup:             "LOOKUP",
	OpLookupP:            "LOOKUPP",
	OpNVerify:            "NVERIFY",
	OpOpen:               "OPEN",
	OpOpenAttr:           "OPENATTR",
	OpOpenConfirm:        "OPEN_CONFIRM",
	OpOpenDowngrade:      "OPEN_DOWNGRADE",
	OpPutFH:              "PUTFH",
	OpPutPubFH:           "PUTPUBFH",
	OpPutRootFH:          "PUTROOTFH",
	OpRead:               "READ",
	OpReaddir:            "READDIR",
	OpReadlink:           "READLINK",
	OpRemove:             "REMOVE",
	OpRename:             "RENAME",
	OpRenew:              "RENEW",
	OpRestoreFH:          "RESTOREFH",
	OpSaveFH:             "SAVEFH",
	OpSecInfo:            "SECINFO",
	OpSetattr:            "SETATTR",
	OpSetClientID:        "SETCLIENTID",
	OpSetClientIDConfirm: "SETCLIENTID_CONFIRM",
	OpVerify:             "VERIFY",
	OpWrite:              "WRITE",
	OpReleaseLockOwner:   "RELEASE_LOCKOWNER",
	OpBackchannelCtl:     "BACKCHANNEL_CTL",
	OpBindConnToSession:  "BIND_CONN_TO_SESSION",
	OpExchangeID:         "EXCHANGE_ID",
	OpCreateSession:      "CREATE_SESSION",
	OpDestroySession:     "DESTROY_SESSION",
	OpFreeStateID:        "FREE_STATEID",
	OpGetDirDelegation:   "GET_DIR_DELEGATION",
	OpGetDeviceInfo:      "GETDEVICEINFO",
	OpGetDeviceList:      "GETDEVICELIST",
	OpLayoutCommit:       "LAYOUTCOMMIT",
	OpLayoutGet:          "LAYOUTGET",
	OpLayoutReturn:       "LAYOUTRETURN",
	OpSecInfoNoName:      "SECINFO_NO_NAME",
	OpSequence:           "SEQUENCE",
	OpSetSSV:             "SET_SSV",
	OpTestStateID:        "TEST_STATEID",
	OpWantDelegation:     "WANT_DELEGATION",
	OpDestroyClientID:    "DESTROY_CLIENTID",
	OpReclaimComplete:    "RECLAIM_COMPLETE",
	OpAllocate:           "ALLOCATE",
	OpCopy:               "COPY",
	OpCopyNotify:         "COPY_NOTIFY",
	OpDeallocate:         "DEALLOCATE",
	OpIOAdvise:           "IO_ADVISE",
	OpLayoutError:        "LAYOUTERROR",
	OpLayoutStats:        "LAYOUTSTATS",
	OpOffloadCancel:      "OFFLOAD_CANCEL",
	OpOffloadStatus:      "OFFLOAD_STATUS",
	OpReadPlus:           "READ_PLUS",
	OpSeek:               "SEEK",
	OpWriteSame:          "WRITE_SAME",
	OpClone:              "CLONE",
	OpGetXattr:           "GETXATTR",
	OpSetXattr:           "SETXATTR",
	OpListXattrs:         "LISTXATTRS",
	OpRemoveXattr:        "REMOVEXATTR",
}

// OpName returns an operation's name, which is "ILLEGAL" for any that is unknown.
func OpName(op uint32) string {
	if op < OpAccess || op >= uint32(len(opNames)) {
		return "ILLEGAL"
	}
	return opNames[op]
}

// The attributes of version 4.
const (
	AttrSupportedAttrs    = 0
	AttrType              = 1
	AttrFHExpireType      = 2
	AttrChange            = 3
	AttrSize              = 4
	AttrLinkSupport       = 5
	AttrSymlinkSupport    = 6
	AttrNamedAttr         = 7
	AttrFSID              = 8
	AttrUniqueHandles     = 9
	AttrLeaseTime         = 10
	AttrRdattrError       = 11
	AttrACL               = 12
	AttrACLSupport        = 13
	AttrArchive           = 14
	AttrCanSetTime        = 15
	AttrCaseInsensitive   = 16
	AttrCasePreserving    = 17
	AttrChownRestricted   = 18
	AttrFileHandle        = 19
	AttrFileID            = 20
	AttrFilesAvail        = 21
	AttrFilesFree         = 22
	AttrFilesTotal        = 23
	AttrFSLocations       = 24
	AttrHidden            = 25
	AttrHomogeneous       = 26
	AttrMaxFileSize       = 27
	AttrMaxLink           = 28
	AttrMaxName           = 29
	AttrMaxRead           = 30
	AttrMaxWrite          = 31
	AttrMimeType          = 32
	AttrMode              = 33
	AttrNoTrunc           = 34
	AttrNumLinks          = 35
	AttrOwner             = 36
	AttrOwnerGroup        = 37
	AttrQuotaAvailHard    = 38
	AttrQuotaAvailSoft    = 39
	AttrQuotaUsed         = 40
	AttrRawDev            = 41
	AttrSpaceAvail        = 42
	AttrSpaceFree         = 43
	AttrSpaceTotal        = 44
	AttrSpaceUsed         = 45
	AttrSystem            = 46
	AttrTimeAccess        = 47
	AttrTimeAccessSet     = 48
	AttrTimeBackup        = 49
	AttrTimeCreate        = 50
	AttrTimeDelta         = 51
	AttrTimeMetadata      = 52
	AttrTimeModify        = 53
	AttrTimeModifySet     = 54
	AttrMountedOnFileID   = 55
	AttrDirNotifDelay     = 56
	AttrDirentNotifDelay  = 57
	AttrDACL              = 58
	AttrSACL              = 59
	AttrChangePolicy      = 60
	AttrFSStatus          = 61
	AttrFSLayoutType      = 62
	AttrLayoutHint        = 63
	AttrLayoutType        = 64
	AttrLayoutBlksize     = 65
	AttrLayoutAlignment   = 66
	AttrFSLocationsInfo   = 67
	AttrMDSThreshold      = 68
	AttrRetentionGet      = 69
	AttrRetentionSet      = 70
	AttrRetentEvtGet      = 71
	AttrRetentEvtSet      = 72
	AttrRetentionHold     = 73
	AttrModeSetMasked     = 74
	AttrSuppattrExclCreat = 75
	AttrFSCharsetCap      = 76
	AttrCloneBlksize      = 77
	AttrSpaceFreed        = 78
	AttrChangeAttrType    = 79
	AttrSecLabel          = 80
	AttrModeUmask         = 81
	AttrXattrSupport      = 82
	AttrOffline           = 83
	AttrTimeDelegAccess   = 84
	AttrTimeDelegModify   = 85
	AttrOpenArguments     = 86
)
