package nfsbind

import "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"

// A procedure is one of NFSv3 (RFC 1813) or its side protocols, or an
// operation of NFSv4.
type procedure struct {
	args, result *shape
	effect       effect
}

// An effect says whether running a procedure a second time can do harm, or
// give another answer.
type effect bool

const (
	repeatable effect = false
	changes    effect = true
)

var (
	fh3       = blob
	dirop3    = seq(fh3, blob)
	postOp3   = optional(fixed(84))
	setTime3  = union(void, arms{2: hyper})
	sattr3    = seq(optional(word), optional(word), optional(word), optional(hyper), setTime3, setTime3)
	device3   = seq(sattr3, hyper)
	ioSizes3  = seq(ioSize, ioSize, ioSize) // the most, the preferred, and the multiple
	maxACL3   = 2 * (8 + 1024*12)           // access and default entries
	anyResult = unread(unbounded)

	// small3 fits every result without data or entries. CREATE's is the longest.
	small3 = unread(280)
)

// unread is a result of which only the bound matters, as nothing follows it.
func unread(bound int) *shape { return atMost(bound, seq()) }

var nfs3 = []procedure{
	nfsproto.ProcNull:        {void, void, repeatable},
	nfsproto.ProcGetattr:     {fh3, small3, repeatable},
	nfsproto.ProcSetattr:     {seq(fh3, sattr3, optional(hyper)), small3, changes},
	nfsproto.ProcLookup:      {dirop3, small3, repeatable},
	nfsproto.ProcAccess:      {seq(fh3, word), small3, repeatable},
	nfsproto.ProcReadlink:    {fh3, ifOK(postOp3, atMost(4+nfsproto.MaxPath, item)), repeatable},
	nfsproto.ProcRead:        {seq(fh3, hyper, readCount), ifOK(postOp3, word, word, item), repeatable},
	nfsproto.ProcWrite:       {seq(fh3, hyper, word, word, item), small3, changes},
	nfsproto.ProcCreate:      {seq(dirop3, union(nil, arms{0: sattr3, 1: sattr3, 2: hyper})), small3, changes},
	nfsproto.ProcMkdir:       {seq(dirop3, sattr3), small3, changes},
	nfsproto.ProcSymlink:     {seq(dirop3, sattr3, item), small3, changes},
	nfsproto.ProcMknod:       {seq(dirop3, union(void, arms{3: device3, 4: device3, 6: sattr3, 7: sattr3})), small3, changes},
	nfsproto.ProcRemove:      {dirop3, small3, changes},
	nfsproto.ProcRmdir:       {dirop3, small3, changes},
	nfsproto.ProcRename:      {seq(dirop3, dirop3), small3, changes},
	nfsproto.ProcLink:        {seq(fh3, dirop3), small3, changes},
	nfsproto.ProcReaddir:     {seq(fh3, hyper, hyper, maxCount), counted(anyResult), repeatable},
	nfsproto.ProcReaddirPlus: {seq(fh3, hyper, hyper, word, maxCount), counted(anyResult), repeatable},
	nfsproto.ProcFSStat:      {fh3, small3, repeatable},
	nfsproto.ProcFSInfo:      {fh3, ifOK(postOp3, ioSizes3, ioSizes3, ioSize, fixed(20)), repeatable},
	nfsproto.ProcPathconf:    {fh3, small3, repeatable},
	nfsproto.ProcCommit:      {seq(fh3, hyper, word), small3, repeatable},
}

var nfsacl3 = []procedure{
	0: {void, void, repeatable},                                   // NULL
	1: {seq(fh3, word), unread(small3.max + maxACL3), repeatable}, // GETACL
	2: {seq(fh3, word), small3, changes},                          // SETACL
}

// MOUNT is not meant to cross RDMA, but servers such as go-nfs answer it there too.
var mount3 = []procedure{
	nfsproto.MountNull:    {void, void, repeatable},
	nfsproto.MountMnt:     {blob, unread(1024), repeatable},
	nfsproto.MountDump:    {void, anyResult, repeatable},
	nfsproto.MountUmnt:    {blob, void, repeatable},
	nfsproto.MountUmntAll: {void, void, repeatable},
	nfsproto.MountExport:  {void, anyResult, repeatable},
}
