package nfsbind

import (
	"encoding/binary"
	"errors"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

var (
	errUnknown = errors.New("nfsbind: an operation or a union's arm is unknown")
	errChunk   = errors.New("nfsbind: a chunk does not match an item of the message")

	errIneligible = errors.New("nfsbind: a Read chunk holds an item that is not eligible for direct placement")
)

// A walker steps through a message. After its first error it reads zeros and
// does not move. Each step takes at least four bytes, so a walk's time is
// linear in the message, whatever counts it claims.
type walker struct {
	nfsproto.Decoder
	maxIO uint32

	payloads []xprt.Payload // taken out of a call, and not yet reached
	placed   [][]byte       // taken out of a reply, and not yet reached

	ineligible    bool  // a payload was the bytes of an item that may not be taken out
	callbackSizes []int // the offsets of the words of that kind

	collect bool // note the eligible items
	items   []int
	extra   int // what the latest arguments add to their result's bound
}

func padded(n uint32) int64 { return (int64(n) + 3) &^ 3 }

// opaque steps over an opaque that is not eligible for direct placement, and
// returns the bytes of it that are in the message.
func (w *walker) opaque() []byte {
	n := w.Word()
	if w.takePayload(n) {
		w.ineligible = true
		return nil
	}
	return w.Take(padded(n))
}

// takePayload reports whether the opaque whose length, n, has just been read is
// the next payload, and if so steps over that.
func (w *walker) takePayload(n uint32) bool {
	if len(w.payloads) == 0 || w.payloads[0].Position != w.Off {
		return false
	}
	// The rest of a longer chunk would become part of the message, so it must be last.
	if size := int64(len(w.payloads[0].Data)); size < int64(n) || size > padded(n) && w.Off < len(w.Msg) {
		w.Fail(errChunk)
	}
	w.payloads = w.payloads[1:]
	return true
}

// item steps over an opaque that is eligible. A Write chunk may be longer than
// its item, since servers count the padding, and not all of them rightly. As in
// Linux, the padding of an inline item may be missing at the end of the message.
func (w *walker) item() {
	var chunk []byte
	if len(w.placed) > 0 {
		chunk, w.placed = w.placed[0], w.placed[1:]
	}
	switch n := w.Word(); {
	case len(chunk) > 0:
		if n == 0 || int64(len(chunk)) < int64(n) {
			w.Fail(errChunk)
		}
	case !w.takePayload(n):
		w.Take(max(int64(n), min(padded(n), int64(len(w.Msg)-w.Off))))
	}
}

// checkPayloads returns an error unless each payload up to this point in the
// message was an eligible item (RFC 8166, section 6.1). If the walk is complete,
// none may be left.
func (w *walker) checkPayloads() error {
	if w.ineligible || len(w.payloads) > 0 && (w.Err == nil || w.Err == errUnknown && w.payloads[0].Position < w.Off) {
		return errIneligible
	}
	return nil
}

// lower steps over a word, which it lowers to limit, and returns it.
func (w *walker) lower(limit uint32) uint32 {
	n := w.Word()
	if n > limit {
		n = limit
		binary.BigEndian.PutUint32(w.Msg[w.Off-4:], n)
	}
	return n
}

// walk steps over a value of shape s.
func (w *walker) walk(s *shape) {
	switch s.kind {
	case kindFixed:
		w.Take(int64(s.max))
	case kindOpaque:
		w.opaque()
	case kindItem:
		at := w.Off
		w.item()
		if w.Err == nil && w.collect {
			w.items = append(w.items, at)
		}
	case kindSequence:
		for _, field := range s.parts {
			w.walk(field)
		}
	case kindArray:
		for n := w.Word(); n > 0 && w.Err == nil; n-- {
			w.walk(s.parts[0])
		}
	case kindList:
		for w.Word() != 0 {
			w.walk(s.parts[0])
		}
	case kindUnion:
		if arm, ok := s.arms[w.Word()]; ok {
			w.walk(arm)
		} else if s.other != nil {
			w.walk(s.other)
		} else {
			w.Fail(errUnknown)
		}
	case kindReadCount:
		w.extra = int(min(w.lower(w.maxIO), unbounded))
	case kindMaxCount:
		w.extra = int(min(w.lower(max(w.maxIO, defaultMaxIO)), unbounded))
	case kindIOSize:
		w.lower(w.maxIO)
	case kindCallbackSize:
		at := w.Off
		w.Word()
		if w.Err == nil {
			w.callbackSizes = append(w.callbackSizes, at)
		}
	case kindAttrRequest:
		w.extra = attrsBound(w.bitmap())
	case kindAttrs:
		mask := w.bitmap()
		lowerAttrs(mask, w.opaque(), w.maxIO)
	}
}

func (w *walker) bitmap() []byte { return w.Take(4 * int64(w.Word())) }

// wrapped reports whether a call's body, and so its reply's, is RPCSEC_GSS's
// and not the program's (RFC 2203, section 5).
func wrapped(cred rpcmsg.Auth) bool {
	const procData, serviceNone = 0, 1
	if cred.Flavor != rpcmsg.AuthGSS {
		return false
	}
	d := nfsproto.Decoder{Msg: cred.Body}
	_, proc, _, service := d.Word(), d.Word(), d.Word(), d.Word()
	return proc != procData || service != serviceNone
}
