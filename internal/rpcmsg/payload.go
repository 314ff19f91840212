package rpcmsg

import (
	"errors"
	"fmt"
)

// A Payload is xprt.Payload, which this package cannot import: the bytes of an
// XDR item, without padding, that belong at Position in a message from which
// they have been taken out (RFC 8166, section 3.4.4).
type Payload interface{ ~payload }

type payload = struct {
	Position int
	Data     []byte
}

// CheckPayloads checks that the payloads have places in msg, and returns the
// number of bytes that they add to it, padding included.
func CheckPayloads[P Payload](msg []byte, payloads []P) (added int64, err error) {
	least := 8 // the XID and the type always stay at the start
	for i := range payloads {
		p := payload(payloads[i])
		if p.Position < least || p.Position > len(msg) || p.Position%4 != 0 {
			return 0, fmt.Errorf("payload %d has position %d in a message of %d bytes; positions are multiples of 4, in order, and past the RPC header", i, p.Position, len(msg))
		}
		least = p.Position
		added += (int64(len(p.Data)) + 3) &^ 3
	}
	return added, nil
}

// CheckReply checks what a handler made of the call with that XID, and returns
// the length of the whole reply.
func CheckReply[P Payload](xid uint32, msg []byte, payloads []P) (size int64, err error) {
	if !Is(msg, xid, TypeReply) {
		return 0, errors.New("Response.Msg does not start with the call's XID and REPLY")
	}
	if len(payloads) > 0 {
		size, err = CheckPayloads(msg, payloads)
	}
	return size + int64(len(msg)), err
}

// Pieces calls add with the consecutive pieces of the whole message, which is
// msg with each payload and its XDR padding put back. Pieces may be empty, and
// must not be changed. The payloads must have passed [CheckPayloads].
func Pieces[P Payload](msg []byte, payloads []P, add func(piece []byte)) {
	at := 0
	for i := range payloads {
		p := payload(payloads[i])
		add(msg[at:p.Position])
		add(p.Data)
		add(Padding(len(p.Data)))
		at = p.Position
	}
	add(msg[at:])
}

// AppendWhole appends to b the whole message, as [Pieces] gives it.
func AppendWhole[P Payload](b, msg []byte, payloads []P) []byte {
	if len(payloads) == 0 {
		return append(b, msg...)
	}
	Pieces(msg, payloads, func(piece []byte) { b = append(b, piece...) })
	return b
}

// Len is the number of bytes in p.
func Len[P Payload](p P) int { return len(payload(p).Data) }

// OnlyPayload returns the payload that has bytes, if exactly one has, and otherwise nil.
func OnlyPayload[P Payload](payloads []P) (position int, data []byte) {
	for i := range payloads {
		switch p := payload(payloads[i]); {
		case len(p.Data) == 0:
		case data != nil:
			return 0, nil
		default:
			position, data = p.Position, p.Data
		}
	}
	return position, data
}
