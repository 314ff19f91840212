package iwarp

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
)

// A termCode is the first two bytes of a Terminate: 4 bits of layer, 4 of error
// type, and the error code.
type termCode uint16

const (
	termNone termCode = 0xffff // no error; never on the wire

	termSourceSTag      termCode = 0x0100
	termSourceBounds    termCode = 0x0101
	termRights          termCode = 0x0102
	termInvalidate      termCode = 0x0109
	termRDMAPVersion    termCode = 0x0205
	termOpcode          termCode = 0x0206
	termStream          termCode = 0x0207
	termSinkSTag        termCode = 0x1100
	termSinkBounds      termCode = 0x1101
	termTaggedVersion   termCode = 0x1104
	termQueue           termCode = 0x1201
	termNoBuffer        termCode = 0x1202
	termMSN             termCode = 0x1203
	termOffset          termCode = 0x1204
	termTooLong         termCode = 0x1205
	termUntaggedVersion termCode = 0x1206
	termCRC             termCode = 0x2002
	termFraming         termCode = 0x2003
	termIRD             termCode = 0x2006
	termRTR             termCode = 0x2007
)

var termText = map[termCode]string{
	0x0000:              "local catastrophic error in RDMAP",
	termSourceSTag:      "invalid STag",
	termSourceBounds:    "access outside the region's bounds",
	termRights:          "access rights violation",
	0x0103:              "STag of another connection",
	0x0104:              "offset wraps",
	termInvalidate:      "STag cannot be invalidated",
	0x01ff:              "unspecified protection error",
	termRDMAPVersion:    "invalid RDMAP version",
	termOpcode:          "unexpected opcode",
	termStream:          "catastrophic error on this connection",
	0x0208:              "catastrophic error on all connections",
	0x0209:              "STag cannot be invalidated",
	0x02ff:              "unspecified operation error",
	0x1000:              "local catastrophic error in DDP",
	termSinkSTag:        "invalid STag",
	termSinkBounds:      "access outside the region's bounds",
	0x1102:              "STag of another connection",
	0x1103:              "offset wraps",
	termTaggedVersion:   "invalid DDP version",
	termQueue:           "invalid queue number",
	termNoBuffer:        "no buffer posted for the message",
	termMSN:             "message sequence number out of order",
	termOffset:          "invalid message offset",
	termTooLong:         "message too long for its buffer",
	termUntaggedVersion: "invalid DDP version",
	0x2001:              "TCP connection lost",
	termCRC:             "CRC mismatch",
	termFraming:         "invalid frame length",
	0x2004:              "invalid MPA request or reply",
	0x2005:              "local catastrophic error in MPA",
	termIRD:             "too few resources for Reads",
	termRTR:             "no ready-to-receive message in common",
}

func (c termCode) String() string {
	if text, ok := termText[c]; ok {
		return text
	}
	return fmt.Sprintf("layer %d, type %d, code %d", uint16(c>>12), uint16(c>>8&15), uint8(c))
}

// accessCode picks the code for an error of the key table.
func accessCode(err error, stag, bounds termCode) termCode {
	switch {
	case errors.Is(err, soft.ErrBounds):
		return bounds
	case errors.Is(err, soft.ErrRights):
		return termRights
	}
	return stag
}

// What follows a Terminate's first four bytes.
const (
	hasLength      = 0x80
	hasDDPHeader   = 0x40
	hasReadRequest = 0x20
)

// A violation is the peer's breach of the protocol. A queue pair that fails
// with one sends a Terminate.
type violation struct {
	code    termCode
	detail  string
	headers []byte // of the FPDU at fault, with its Read Request; may be empty
}

func (v *violation) Error() string { return fmt.Sprintf("iwarp: %s: %v", v.detail, v.code) }

func (v *violation) appendTerminate(b []byte, crc bool) []byte {
	flags := bit[uint8](len(v.headers) > 0, hasLength|hasDDPHeader) | bit[uint8](len(v.headers) > untaggedLen, hasReadRequest)
	body := append([]byte{byte(v.code >> 8), byte(v.code), flags, 0}, v.headers...)
	return appendFPDU(b, &header{op: opTerminate, last: true, msn: 1, payload: len(body)}, body, crc)
}

// A termination is the peer's Terminate.
type termination struct {
	code    termCode
	raw     [4]byte
	culprit header // of the FPDU at fault, if named
	named   bool
}

func parseTerminate(body []byte) *termination {
	t := new(termination)
	rest := body[copy(t.raw[:], body):]
	t.code = termCode(binary.BigEndian.Uint16(t.raw[:]))
	flags := t.raw[2]

	// On little-endian hosts siw swaps the layer with the type, and puts the
	// flags in the low bits.
	swapped := t.code<<4&0xf000 | t.code>>4&0x0f00 | t.code&0xff
	lowFlags := flags != 0 && flags < 8
	if termText[swapped] != "" && (lowFlags || termText[t.code] == "") {
		t.code = swapped
	}
	if (flags&hasDDPHeader != 0 || lowFlags) && len(rest) >= taggedLen && len(rest) >= headerLen(rest) {
		t.named = t.culprit.parse(rest) == termNone
	}
	return t
}

func (t *termination) Error() string {
	about := ""
	switch h := &t.culprit; {
	case !t.named:
	case h.op == opWrite:
		about = fmt.Sprintf(" over a Write to STag %#x", h.stag)
	case h.op == opReadRequest:
		about = " over a Read"
	case h.op == opReadResponse:
		about = " over a Read Response"
	default:
		about = " over a Send"
	}
	return fmt.Sprintf("iwarp: the peer terminated the connection%s: %v (Terminate %x)", about, t.code, t.raw)
}

func (t *termination) Unwrap() error { return verbs.ErrDisconnected }

// status is the completion status of the Read that t refuses.
func (t *termination) status() verbs.Status {
	switch t.code >> 8 {
	case termSourceSTag >> 8, termSinkSTag >> 8:
		return verbs.StatusRemoteAccess
	case termQueue >> 8:
		return verbs.StatusRemoteInvalid
	}
	return verbs.StatusRemoteOp
}
