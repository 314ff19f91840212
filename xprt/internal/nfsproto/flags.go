package nfsproto

// Limits.
const (
	MaxHandle3   = 64   // NFS3_FHSIZE
	MaxHandle4   = 128  // NFS4_FHSIZE
	MaxOpaque    = 1024 // NFS4_OPAQUE_LIMIT, which bounds the names of owners, clients and servers
	MaxMountPath = 1024 // MNTPATHLEN
	MaxPath      = 4096 // of a link's target; this is Linux's limit, as the protocol has none
)

// The types of file, which are the same in both versions.
const (
	TypeRegular = 1
	TypeDir     = 2
	TypeBlock   = 3
	TypeChar    = 4
	TypeSymlink = 5
	TypeSocket  = 6
	TypeFIFO    = 7
)

// The bits of ACCESS.
const (
	AccessRead    = 0x1
	AccessLookup  = 0x2
	AccessModify  = 0x4
	AccessExtend  = 0x8
	AccessDelete  = 0x10
	AccessExecute = 0x20
)

// How far a WRITE's data has got when it is answered (stable_how).
const (
	Unstable = 0
	DataSync = 1
	FileSync = 2
)

// How a file is created (createmode3, createmode4). The last is version 4.1's.
const (
	CreateUnchecked   = 0
	CreateGuarded     = 1
	CreateExclusive   = 2
	CreateExclusive41 = 3
)

// How a time is set (time_how, time_how4).
const (
	TimeKeep3   = 0
	TimeServer3 = 1
	TimeClient3 = 2

	TimeServer4 = 0
	TimeClient4 = 1
)

// The properties in FSINFO.
const (
	FSLink        = 0x1
	FSSymlink     = 0x2
	FSHomogeneous = 0x8
	FSCanSetTime  = 0x10
)

// The flags of EXCHANGE_ID, and its kinds of state protection.
const (
	ExchangeMovedRefer      = 0x1
	ExchangeMovedMigr       = 0x2
	ExchangeBindPrincipal   = 0x100
	ExchangeNonPNFS         = 0x10000
	ExchangePNFSMDS         = 0x20000
	ExchangePNFSDS          = 0x40000
	ExchangeUpdateConfirmed = 0x40000000
	ExchangeConfirmed       = 0x80000000

	ProtectNone    = 0
	ProtectMachine = 1
	ProtectSSV     = 2
)

// The flags of CREATE_SESSION, and the directions of BIND_CONN_TO_SESSION.
const (
	SessionPersist  = 0x1
	SessionBackChan = 0x2
	SessionRDMA     = 0x4

	ChannelFore       = 0x1
	ChannelForeOrBoth = 0x3
)

// The arguments and results of OPEN. The Share bits serve for access and for denial.
const (
	ShareRead  = 0x1
	ShareWrite = 0x2
	ShareBoth  = 0x3

	WantMask         = 0xff00
	WantNoDelegation = 0x400
	WantCancel       = 0x500
	WantSignals      = 0x30000

	OpenNoCreate = 0
	OpenCreate   = 1

	ClaimNull         = 0
	ClaimPrevious     = 1
	ClaimDelegateCur  = 2
	ClaimDelegatePrev = 3
	ClaimFH           = 4
	ClaimDelegCurFH   = 5
	ClaimDelegPrevFH  = 6

	OpenResultPOSIXLocks = 0x4

	DelegateNone    = 0
	DelegateNoneExt = 3

	WhyNotWanted   = 0
	WhyContention  = 1
	WhyResource    = 2
	WhyNotSuppType = 3
	WhyCancelled   = 7
)

// The types of lock. With the last two the client says that it will wait. A
// length of LockToEnd covers the rest of the file, however that grows.
const (
	LockRead      = 1
	LockWrite     = 2
	LockWriteWait = 4

	LockToEnd = 1<<64 - 1
)

// OIDKerberos is how SECINFO names the mechanism 1.2.840.113554.1.2.2.
const OIDKerberos = "\x2a\x86\x48\x86\xf7\x12\x01\x02\x02"

// The styles of SECINFO_NO_NAME.
const (
	SecInfoCurrent = 0
	SecInfoParent  = 1
)

// What SEEK looks for and READ_PLUS returns (data_content4), and the options of SETXATTR.
const (
	ContentData = 0
	ContentHole = 1

	XattrEither = 0
)
