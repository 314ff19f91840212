package rpcrdma

import (
	"encoding/binary"
	"errors"
)

// The errors of [Header.Parse]. With any but ErrShort, the header's first four
// fields are set, so that the message can be answered.
var (
	ErrShort     = errors.New("rpcrdma: message is too short for a transport header")
	ErrVersion   = errors.New("rpcrdma: version is not 1")
	ErrProc      = errors.New("rpcrdma: unknown or retired kind of message")
	ErrTruncated = errors.New("rpcrdma: transport header is cut off")
	ErrMalformed = errors.New("rpcrdma: transport header has an impossible value")
	ErrSegments  = errors.New("rpcrdma: more chunk segments than the limit")
)

// Parse decodes the header at the start of b and returns its length. It
// accepts up to maxSegments segments over all lists, counting an empty Write
// chunk as one. It reuses h's lists, and keeps no reference to b.
func (h *Header) Parse(b []byte, maxSegments int) (int, error) {
	h.Reset()
	if len(b) < fixedLen {
		return 0, ErrShort
	}
	h.XID = be.Uint32(b)
	h.Version = be.Uint32(b[4:])
	h.Credits = be.Uint32(b[8:])
	h.Proc = Proc(be.Uint32(b[12:]))

	var (
		n   int
		err error
	)
	switch {
	case h.Proc == ProcError:
		// ERR_VERS has one form in all versions, and echoes the call's version (RFC 8166, 7 and 4.5).
		n, err = h.parseError(b)
		if h.Version != Version && (err != nil || h.Code != CodeVers) {
			err = ErrVersion
		}
	case h.Version != Version:
		err = ErrVersion
	case h.Proc != ProcMsg && h.Proc != ProcNoMsg: // RFC 8166, 4.2.4 and 4.6
		err = ErrProc
	case len(b) >= MinHeaderLen && be.Uint64(b[fixedLen:]) == 0 && be.Uint32(b[fixedLen+8:]) == 0:
		return MinHeaderLen, nil // Most headers have three empty lists.
	default:
		n, err = h.parseLists(b, maxSegments)
	}
	if err != nil {
		h.Reset()
		return 0, err
	}
	return n, nil
}

var be = binary.BigEndian

// The three lists, in their order.
const (
	readList = iota
	writeList
	replyChunk
)

// parseLists returns the length of the header b, whose lists may have room segments.
// Each entry of a list has a 1, and then its position or its number of segments. A 0 ends
// the list.
func (h *Header) parseLists(b []byte, room int) (int, error) {
	at := fixedLen
	for list := readList; list <= replyChunk; {
		if len(b)-at < 4 {
			return 0, ErrTruncated
		}
		switch present := be.Uint32(b[at : at+4]); {
		case present == 0:
			list, at = list+1, at+4
			continue
		case present > 1:
			return 0, ErrMalformed
		case len(b)-at < 8:
			return 0, ErrTruncated
		}
		word := be.Uint32(b[at+4 : at+8])
		segments := int64(word)
		if list == readList {
			segments = 1
		}
		if list == writeList && segments == 0 {
			room--
		}
		switch at += 8; {
		case segments > int64(room):
			return 0, ErrSegments
		case list == readList && word%4 != 0: // RFC 8166, 3.4.5
			return 0, ErrMalformed
		case segments*segmentLen > int64(len(b)-at):
			return 0, ErrTruncated
		}
		end := at + int(segments)*segmentLen
		switch list {
		case readList:
			h.Reads = append(h.Reads, ReadSegment{word, segmentAt(b, at)})
		case writeList:
			h.AddWrite().parse(b[at:end])
		default:
			h.Reply.parse(b[at:end])
			h.HasReply = true
			return end, nil
		}
		at, room = end, room-int(segments)
	}
	return at, nil
}

func segmentAt(b []byte, at int) Segment {
	s := (*[segmentLen]byte)(b[at : at+segmentLen])
	return Segment{Handle: be.Uint32(s[:]), Length: be.Uint32(s[4:]), Offset: be.Uint64(s[8:])}
}

// parse appends the segments that b consists of.
func (c *Chunk) parse(b []byte) {
	for at := 0; at < len(b); at += segmentLen {
		*c = append(*c, segmentAt(b, at))
	}
}

// parseError returns the length of the header b, which is an RDMA_ERROR.
func (h *Header) parseError(b []byte) (int, error) {
	if len(b) < fixedLen+4 {
		return 0, ErrTruncated
	}
	switch h.Code = ErrCode(be.Uint32(b[fixedLen:])); {
	case h.Code != CodeVers && h.Code != CodeChunk:
		return 0, ErrMalformed
	case len(b) < h.Len():
		return 0, ErrTruncated
	case h.Code == CodeVers:
		h.VersionLow, h.VersionHigh = be.Uint32(b[fixedLen+4:]), be.Uint32(b[fixedLen+8:])
	}
	return h.Len(), nil
}
