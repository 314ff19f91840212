package nfsbind

import "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"

// The operations of NFSv4.0 (RFC 7531), 4.1 (RFC 5662) and 4.2 (RFC 7863),
// with extended attributes (RFC 8276) and the delegations of RFC 9754.

var (
	// text is a name that the protocol leaves open but servers keep within
	// NFS4_OPAQUE_LIMIT.
	text = opaque(1024)

	status     = word
	bitmap     = array(8, word)
	fh4        = opaque(128)
	stateID    = fixed(16)
	sessionID  = fixed(16)
	deviceID   = fixed(16)
	time4      = fixed(12)
	changeInfo = fixed(20)
	fattr      = seq(bitmap, blob)
	owner      = seq(hyper, text)
	netAddr    = seq(opaque(128), opaque(128))
	netLoc     = union(nil, arms{1: text, 2: text, 3: netAddr})
	ace        = seq(fixed(12), text)
	typedBody  = seq(word, blob) // a layout's content or update, or a device's address

	createType = union(void, arms{3: hyper, 4: hyper, 5: item})
	locker     = union(nil, arms{0: seq(stateID, word), 1: seq(word, stateID, word, owner)})
	lockDenied = seq(hyper, hyper, word, owner)

	openHow   = union(void, arms{1: union(nil, arms{0: fattr, 1: fattr, 2: hyper, 3: seq(hyper, fattr)})})
	openClaim = union(nil, arms{0: blob, 1: word, 2: seq(stateID, blob), 3: blob, 4: void, 5: stateID, 6: void})

	readDelegation  = seq(stateID, word, ace)
	writeDelegation = seq(stateID, word, word, hyper, ace)
	whyNoDelegation = union(void, arms{1: word, 2: word})
	delegation      = union(nil, arms{0: void, 1: readDelegation, 2: writeDelegation, 3: whyNoDelegation, 4: readDelegation, 5: writeDelegation})

	secInfo = ifOK(array(32, union(void, arms{6: seq(opaque(64), word, word)})))

	authSys          = seq(word, blob, word, word, many(word))
	callbackSecurity = many(union(nil, arms{0: void, 1: authSys, 6: seq(word, blob, blob)}))
	channelAttrs     = seq(fixed(24), array(1, word))
	backchannelAttrs = seq(word, callbackSize, callbackSize, callbackSize, word, word, array(1, word))
	implementationID = array(1, seq(text, text, time4))
	protectOps       = seq(bitmap, bitmap)
	protectArgs      = union(nil, arms{0: void, 1: protectOps, 2: seq(protectOps, many(blob), many(blob), word, word)})
	protectResult    = union(nil, arms{0: void, 1: protectOps, 2: seq(protectOps, fixed(16), many(blob))})

	layout        = seq(hyper, hyper, word, typedBody)
	writeResponse = seq(array(1, stateID), hyper, word, hyper)
	fileContent   = union(void, arms{0: seq(hyper, blob), 1: seq(hyper, hyper)})
)

func many(elem *shape) *shape { return array(unbounded, elem) }

var nfs4 = []procedure{
	nfsproto.OpAccess:             {word, ifOK(word, word), repeatable},
	nfsproto.OpClose:              {seq(word, stateID), ifOK(stateID), changes},
	nfsproto.OpCommit:             {seq(hyper, word), ifOK(hyper), repeatable},
	nfsproto.OpCreate:             {seq(createType, blob, fattr), ifOK(changeInfo, bitmap), changes},
	nfsproto.OpDelegPurge:         {hyper, status, changes},
	nfsproto.OpDelegReturn:        {stateID, status, changes},
	nfsproto.OpGetattr:            {attrRequest, ifOK(attrs), repeatable},
	nfsproto.OpGetFH:              {void, ifOK(fh4), repeatable},
	nfsproto.OpLink:               {blob, ifOK(changeInfo), changes},
	nfsproto.OpLock:               {seq(fixed(24), locker), union(void, arms{0: stateID, nfsproto.ErrDenied: lockDenied}), changes},
	nfsproto.OpLockT:              {seq(fixed(20), owner), union(void, arms{nfsproto.ErrDenied: lockDenied}), repeatable},
	nfsproto.OpLockU:              {seq(word, word, stateID, hyper, hyper), ifOK(stateID), changes},
	nfsproto.OpLookup:             {blob, status, repeatable},
	nfsproto.OpLookupP:            {void, status, repeatable},
	nfsproto.OpNVerify:            {fattr, status, repeatable},
	nfsproto.OpOpen:               {seq(fixed(12), owner, openHow, openClaim), ifOK(stateID, changeInfo, word, bitmap, delegation), changes},
	nfsproto.OpOpenAttr:           {word, status, changes},
	nfsproto.OpOpenConfirm:        {seq(stateID, word), ifOK(stateID), changes},
	nfsproto.OpOpenDowngrade:      {seq(stateID, fixed(12)), ifOK(stateID), changes},
	nfsproto.OpPutFH:              {fh4, status, repeatable},
	nfsproto.OpPutPubFH:           {void, status, repeatable},
	nfsproto.OpPutRootFH:          {void, status, repeatable},
	nfsproto.OpRead:               {seq(stateID, hyper, readCount), ifOK(word, item), repeatable},
	nfsproto.OpReaddir:            {seq(hyper, hyper, word, maxCount, bitmap), counted(ifOK(hyper, list(seq(hyper, blob, attrs)), word)), repeatable},
	nfsproto.OpReadlink:           {void, ifOK(atMost(4+nfsproto.MaxPath, item)), repeatable},
	nfsproto.OpRemove:             {blob, ifOK(changeInfo), changes},
	nfsproto.OpRename:             {seq(blob, blob), ifOK(changeInfo, changeInfo), changes},
	nfsproto.OpRenew:              {hyper, status, repeatable},
	nfsproto.OpRestoreFH:          {void, status, repeatable},
	nfsproto.OpSaveFH:             {void, status, repeatable},
	nfsproto.OpSecInfo:            {blob, secInfo, repeatable},
	nfsproto.OpSetattr:            {seq(stateID, fattr), seq(status, bitmap), changes},
	nfsproto.OpSetClientID:        {seq(hyper, text, word, netAddr, word), union(void, arms{0: seq(hyper, hyper), nfsproto.ErrClientIDInUse: netAddr}), changes},
	nfsproto.OpSetClientIDConfirm: {seq(hyper, hyper), status, changes},
	nfsproto.OpVerify:             {fattr, status, repeatable},
	nfsproto.OpWrite:              {seq(stateID, hyper, word, item), ifOK(word, word, hyper), changes},
	nfsproto.OpReleaseLockOwner:   {owner, status, changes},

	nfsproto.OpBackchannelCtl: {seq(word, callbackSecurity), status, changes},
	// A repeat has to reach the server, which binds the connection that it came on.
	nfsproto.OpBindConnToSession: {seq(sessionID, word, word), ifOK(sessionID, word, word), repeatable},
	nfsproto.OpExchangeID:        {seq(owner, word, protectArgs, implementationID), ifOK(fixed(16), protectResult, owner, text, implementationID), repeatable},
	// The server answers a repeat from a slot of its own.
	nfsproto.OpCreateSession:    {seq(fixed(16), channelAttrs, backchannelAttrs, word, callbackSecurity), ifOK(sessionID, word, word, channelAttrs, channelAttrs), repeatable},
	nfsproto.OpDestroySession:   {sessionID, status, changes},
	nfsproto.OpFreeStateID:      {stateID, status, changes},
	nfsproto.OpGetDirDelegation: {seq(word, bitmap, time4, time4, bitmap, bitmap), ifOK(union(nil, arms{0: seq(hyper, stateID, bitmap, bitmap, bitmap), 1: word})), changes},
	nfsproto.OpGetDeviceInfo:    {seq(deviceID, word, maxCount, bitmap), counted(union(void, arms{0: seq(typedBody, bitmap), nfsproto.ErrTooSmall: word})), repeatable},
	nfsproto.OpGetDeviceList:    {fixed(24), ifOK(hyper, hyper, many(deviceID), word), repeatable},
	nfsproto.OpLayoutCommit:     {seq(fixed(20), stateID, optional(hyper), optional(time4), typedBody), ifOK(optional(hyper)), changes},
	nfsproto.OpLayoutGet:        {seq(fixed(36), stateID, maxCount), counted(union(void, arms{0: seq(word, stateID, many(layout)), nfsproto.ErrLayoutTryLater: word})), changes},
	nfsproto.OpLayoutReturn:     {seq(fixed(12), union(void, arms{1: seq(hyper, hyper, stateID, blob)})), ifOK(optional(stateID)), changes},
	nfsproto.OpSecInfoNoName:    {word, secInfo, repeatable},
	nfsproto.OpSequence:         {seq(sessionID, fixed(16)), ifOK(sessionID, fixed(20)), repeatable},
	nfsproto.OpSetSSV:           {seq(blob, blob), ifOK(blob), changes},
	nfsproto.OpTestStateID:      {many(stateID), ifOK(many(status)), repeatable},
	nfsproto.OpWantDelegation:   {seq(word, union(nil, arms{1: word, 4: void, 6: void})), ifOK(delegation), changes},
	nfsproto.OpDestroyClientID:  {hyper, status, changes},
	nfsproto.OpReclaimComplete:  {word, status, changes},

	nfsproto.OpAllocate:      {seq(stateID, hyper, hyper), status, changes},
	nfsproto.OpCopy:          {seq(stateID, stateID, fixed(32), many(netLoc)), union(void, arms{0: seq(writeResponse, word, word), nfsproto.ErrOffloadNoReqs: seq(word, word)}), changes},
	nfsproto.OpCopyNotify:    {seq(stateID, netLoc), ifOK(time4, stateID, many(netLoc)), changes},
	nfsproto.OpDeallocate:    {seq(stateID, hyper, hyper), status, changes},
	nfsproto.OpIOAdvise:      {seq(stateID, hyper, hyper, bitmap), ifOK(bitmap), repeatable},
	nfsproto.OpLayoutError:   {seq(hyper, hyper, stateID, many(seq(deviceID, status, word))), status, repeatable},
	nfsproto.OpLayoutStats:   {seq(hyper, hyper, stateID, fixed(32), deviceID, typedBody), status, repeatable},
	nfsproto.OpOffloadCancel: {stateID, status, changes},
	nfsproto.OpOffloadStatus: {stateID, ifOK(hyper, array(1, status)), repeatable},
	nfsproto.OpReadPlus:      {seq(stateID, hyper, readCount), ifOK(word, many(fileContent)), repeatable},
	nfsproto.OpSeek:          {seq(stateID, hyper, word), ifOK(word, hyper), repeatable},
	nfsproto.OpWriteSame:     {seq(stateID, word, fixed(44), blob), ifOK(writeResponse), changes},
	nfsproto.OpClone:         {seq(stateID, stateID, fixed(24)), status, changes},

	nfsproto.OpGetXattr:    {blob, ifOK(blob), repeatable},
	nfsproto.OpSetXattr:    {seq(word, blob, blob), ifOK(changeInfo), changes},
	nfsproto.OpListXattrs:  {seq(hyper, maxCount), counted(ifOK(hyper, many(blob), word)), repeatable},
	nfsproto.OpRemoveXattr: {blob, ifOK(changeInfo), changes},
}

var illegal = procedure{void, status, repeatable}

// operation reads an operation's number. If the walk fails there, the
// operation is ILLEGAL, which has no arguments.
func (w *walker) operation() (uint32, *procedure) {
	op := w.Word()
	if op < uint32(len(nfs4)) && nfs4[op].args != nil {
		return op, &nfs4[op]
	}
	if op != nfsproto.OpIllegal {
		w.Fail(errUnknown)
	}
	return nfsproto.OpIllegal, &illegal
}
