package nfsbind

// A procedure is one of NFSv3 (RFC 1813) or its side protocols, or an
// operation of NFSv4.
type procedure struct {
	name         string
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

// maxPath bounds a symbolic link's target, as Linux's PATH_MAX does.
const maxPath = 4096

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
	0:  {"NULL", void, void, repeatable},
	1:  {"GETATTR", fh3, small3, repeatable},
	2:  {"SETATTR", seq(fh3, sattr3, optional(hyper)), small3, changes},
	3:  {"LOOKUP", dirop3, small3, repeatable},
	4:  {"ACCESS", seq(fh3, word), small3, repeatable},
	5:  {"READLINK", fh3, ifOK(postOp3, atMost(4+maxPath, item)), repeatable},
	6:  {"READ", seq(fh3, hyper, readCount), ifOK(postOp3, word, word, item), repeatable},
	7:  {"WRITE", seq(fh3, hyper, word, word, item), small3, changes},
	8:  {"CREATE", seq(dirop3, union(nil, arms{0: sattr3, 1: sattr3, 2: hyper})), small3, changes},
	9:  {"MKDIR", seq(dirop3, sattr3), small3, changes},
	10: {"SYMLINK", seq(dirop3, sattr3, item), small3, changes},
	11: {"MKNOD", seq(dirop3, union(void, arms{3: device3, 4: device3, 6: sattr3, 7: sattr3})), small3, changes},
	12: {"REMOVE", dirop3, small3, changes},
	13: {"RMDIR", dirop3, small3, changes},
	14: {"RENAME", seq(dirop3, dirop3), small3, changes},
	15: {"LINK", seq(fh3, dirop3), small3, changes},
	16: {"READDIR", seq(fh3, hyper, hyper, maxCount), counted(anyResult), repeatable},
	17: {"READDIRPLUS", seq(fh3, hyper, hyper, word, maxCount), counted(anyResult), repeatable},
	18: {"FSSTAT", fh3, small3, repeatable},
	19: {"FSINFO", fh3, ifOK(postOp3, ioSizes3, ioSizes3, ioSize, fixed(20)), repeatable},
	20: {"PATHCONF", fh3, small3, repeatable},
	21: {"COMMIT", seq(fh3, hyper, word), small3, repeatable},
}

var nfsacl3 = []procedure{
	0: {"NULL", void, void, repeatable},
	1: {"GETACL", seq(fh3, word), unread(small3.max + maxACL3), repeatable},
	2: {"SETACL", seq(fh3, word), small3, changes},
}

// MOUNT is not meant to cross RDMA, but servers such as go-nfs answer it there too.
var mount3 = []procedure{
	0: {"NULL", void, void, repeatable},
	1: {"MNT", blob, unread(1024), repeatable},
	2: {"DUMP", void, anyResult, repeatable},
	3: {"UMNT", blob, void, repeatable},
	4: {"UMNTALL", void, void, repeatable},
	5: {"EXPORT", void, anyResult, repeatable},
}
