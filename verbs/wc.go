package verbs

import "strconv"

// A WC is a work completion. Unless Status is StatusSuccess, only CID and
// Status are reliable.
type WC struct {
	CID    CID
	Status Status
	Op     Opcode
	Flags  WCFlags

	// Len counts the bytes received, or moved by a send request.
	Len int

	Imm            uint32 // with WithImm
	InvalidatedKey uint32 // with WithInv: the local key that the peer invalidated

	// From is the sender of a datagram. Its QKey is the receiver's own.
	From *Destination
}

// WCFlags describe a completion.
type WCFlags uint8

// The flags of a completion.
const (
	WithImm  WCFlags = 1 << iota // Imm is valid
	WithInv                      // InvalidatedKey is valid
	Emulated                     // the provider did the work itself, in place of its device

	// Followed says that another handler of this queue pair runs straight after
	// this one, so a consumer may put off posting until then, and post for both
	// in one chain. A provider need never set it.
	Followed
)

// A Status is the outcome of a work request. The values are those of the verbs.
type Status uint8

// The statuses that providers report. A device may report others.
const (
	StatusSuccess          Status = 0
	StatusLocalLength      Status = 1  // a Send was longer than its Receive
	StatusLocalQPOp        Status = 2  // the request was not valid for this queue pair
	StatusLocalProtection  Status = 4  // a local buffer could not be used
	StatusFlushed          Status = 5  // the queue pair was in its error state
	StatusBind             Status = 6  // a registration or invalidation failed
	StatusBadResponse      Status = 7  // the peer's answer did not fit the request
	StatusLocalAccess      Status = 8  // the peer's request broke local protection
	StatusRemoteInvalid    Status = 9  // the peer found the request invalid
	StatusRemoteAccess     Status = 10 // the peer refused the key, bounds or rights
	StatusRemoteOp         Status = 11 // the peer could not carry out the request
	StatusRetryExceeded    Status = 12 // the peer did not answer
	StatusRNRRetryExceeded Status = 13 // the peer had no Receive posted
	StatusFatal            Status = 19 // the device failed or was removed
	StatusGeneral          Status = 21
)

var statusNames = [...]string{
	"SUCCESS", "LOC_LEN_ERR", "LOC_QP_OP_ERR", "LOC_EEC_OP_ERR", "LOC_PROT_ERR", "WR_FLUSH_ERR",
	"MW_BIND_ERR", "BAD_RESP_ERR", "LOC_ACCESS_ERR", "REM_INV_REQ_ERR", "REM_ACCESS_ERR", "REM_OP_ERR",
	"RETRY_EXC_ERR", "RNR_RETRY_EXC_ERR", "LOC_RDD_VIOL_ERR", "REM_INV_RD_REQ_ERR", "REM_ABORT_ERR",
	"INV_EECN_ERR", "INV_EEC_STATE_ERR", "FATAL_ERR", "RESP_TIMEOUT_ERR", "GENERAL_ERR",
}

// String returns the name that Linux's tracepoints print, such as "WR_FLUSH_ERR".
func (s Status) String() string {
	if int(s) < len(statusNames) {
		return statusNames[s]
	}
	return "status " + strconv.Itoa(int(s))
}

// Error makes a status an error, as [syscall.Errno] is one. If a request's failure
// ends a connection, [QP.Err] matches its status.
func (s Status) Error() string { return s.String() }
