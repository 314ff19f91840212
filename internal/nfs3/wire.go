package nfs3

import "github.com/xprtrdma/xprtrdma/xprt/oncrpc"

// The program and its version.
const (
	Program = 100003
	Version = 3
)

// The procedures that the client has.
const (
	ProcGetAttr     = 1
	ProcSetAttr     = 2
	ProcLookup      = 3
	ProcRead        = 6
	ProcWrite       = 7
	ProcCreate      = 8
	ProcSymlink     = 10
	ProcRemove      = 12
	ProcReadDirPlus = 17
	ProcFSInfo      = 19
	ProcCommit      = 21
)

// A Handle names a file to its server.
type Handle []byte

// A FileType is an ftype3.
type FileType uint32

// The types that the client tells apart.
const (
	Regular   FileType = 1
	Directory FileType = 2
	Symlink   FileType = 5
)

// A Time is an nfstime3.
type Time struct{ Seconds, Nanoseconds uint32 }

// An Attr is an fattr3.
type Attr struct {
	Type                  FileType
	Mode, Links, UID, GID uint32
	Size, Used            uint64
	Device                [2]uint32
	FSID, FileID          uint64
	Atime, Mtime, Ctime   Time
}

// Stability is a stable_how.
type Stability uint32

// How far a WRITE's data must have got when the server answers.
const (
	Unstable Stability = 0
	DataSync Stability = 1
	FileSync Stability = 2
)

// A Verifier changes when the server may have lost uncommitted data.
type Verifier [8]byte

// A Result is the result of any procedure. What follows a failure's status is
// not decoded.
type Result[T any] struct {
	Status Status `xdr:"union"`
	OK     T      `xdr:"unioncase=0"`
}

// The arguments, and the results on success, as RFC 1813 lays them out.
type (
	// NewAttr is an sattr3 that leaves the times alone.
	NewAttr struct {
		Mode         *uint32 `xdr:"optional"`
		UID          *uint32 `xdr:"optional"`
		GID          *uint32 `xdr:"optional"`
		Size         *uint64 `xdr:"optional"`
		Atime, Mtime uint32  // 0 is DONT_CHANGE
	}
	Change struct {
		Before *struct {
			Size         uint64
			Mtime, Ctime Time
		} `xdr:"optional"`
		After *Attr `xdr:"optional"`
	}
	DirOp struct {
		Dir  Handle
		Name string
	}
	SetAttrArgs struct {
		File  Handle
		Attr  NewAttr
		Guard *Time `xdr:"optional"`
	}
	LookupOK struct {
		File    Handle
		Attr    *Attr `xdr:"optional"`
		DirAttr *Attr `xdr:"optional"`
	}
	Range struct {
		File   Handle
		Offset uint64
		Count  uint32
	}
	ReadOK struct {
		Attr  *Attr `xdr:"optional"`
		Count uint32
		EOF   bool
		Data  oncrpc.Payload
	}
	WriteArgs struct {
		Range
		Stable Stability
		Data   oncrpc.Payload
	}
	WriteOK struct {
		Change    Change
		Count     uint32
		Committed Stability
		Verifier  Verifier
	}
	CreateArgs struct {
		DirOp
		How  uint32 // 0 is UNCHECKED
		Attr NewAttr
	}
	CreateOK struct {
		File *Handle `xdr:"optional"`
		Attr *Attr   `xdr:"optional"`
		Dir  Change
	}
	SymlinkArgs struct {
		DirOp
		Attr   NewAttr
		Target string
	}
	ReadDirPlusArgs struct {
		Dir                Handle
		Cookie             uint64
		Verifier           Verifier
		DirCount, MaxCount uint32
	}
	Entry struct {
		FileID uint64
		Name   string
		Cookie uint64
		Attr   *Attr   `xdr:"optional"`
		File   *Handle `xdr:"optional"`
		Next   *Entry  `xdr:"optional"`
	}
	ReadDirPlusOK struct {
		Attr     *Attr `xdr:"optional"`
		Verifier Verifier
		First    *Entry `xdr:"optional"`
		EOF      bool
	}
	FSInfo struct {
		Attr                           *Attr `xdr:"optional"`
		ReadMax, ReadPref, ReadMult    uint32
		WriteMax, WritePref, WriteMult uint32
		DirPref                        uint32
		MaxFileSize                    uint64
		TimeDelta                      Time
		Properties                     uint32
	}
	CommitOK struct {
		Change   Change
		Verifier Verifier
	}
)
