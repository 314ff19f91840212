package nfsproto

import (
	"io/fs"
	"math/bits"
	"time"
)

// A Bitmap is a set of version 4's attributes. It has room for all that are defined.
type Bitmap [3]uint32

// BitmapOf returns the set of those attributes.
func BitmapOf(attrs ...int) (b Bitmap) {
	for _, attr := range attrs {
		b.Add(attr)
	}
	return b
}

// Add adds an attribute to the set.
func (b *Bitmap) Add(attr int) { b[attr/32] |= 1 << (attr % 32) }

// Has reports whether an attribute is in the set.
func (b Bitmap) Has(attr int) bool { return b[attr/32]&(1<<(attr%32)) != 0 }

// And returns the attributes that are in both sets.
func (b Bitmap) And(o Bitmap) Bitmap { return Bitmap{b[0] & o[0], b[1] & o[1], b[2] & o[2]} }

// Or returns the attributes that are in either set.
func (b Bitmap) Or(o Bitmap) Bitmap { return Bitmap{b[0] | o[0], b[1] | o[1], b[2] | o[2]} }

// Without returns the attributes that are in b and not in o.
func (b Bitmap) Without(o Bitmap) Bitmap { return Bitmap{b[0] &^ o[0], b[1] &^ o[1], b[2] &^ o[2]} }

// Empty reports whether the set has no attribute.
func (b Bitmap) Empty() bool { return b == Bitmap{} }

// All yields the attributes in the order of their values in a message. Write
// "for attr := range b.All".
func (b Bitmap) All(yield func(attr int) bool) {
	for i, word := range b {
		for ; word != 0; word &= word - 1 {
			if !yield(32*i + bits.TrailingZeros32(word)) {
				return
			}
		}
	}
}

// Bitmap appends a bitmap4, without empty words at its end.
func (e *Encoder) Bitmap(b Bitmap) {
	n := len(b)
	for n > 0 && b[n-1] == 0 {
		n--
	}
	e.Word(uint32(n))
	e.Words(b[:n]...)
}

// UnknownAttr stands in a decoded Bitmap for all attributes that are too high for one.
const UnknownAttr = 95

// Bitmap returns a bitmap4.
func (d *Decoder) Bitmap() (b Bitmap) {
	for i, n := uint32(0), d.Word(); i < n && d.Err == nil; i++ {
		if word := d.Word(); i < uint32(len(b)) {
			b[i] = word
		} else if word != 0 {
			b.Add(UnknownAttr)
		}
	}
	return b
}

// A StateID names an open or a lock owner's locks (RFC 8881, section 8.2). The zero
// value is the anonymous one.
type StateID struct {
	Seq   uint32
	Other [12]byte
}

// The special state IDs (RFC 8881, section 8.2.3).
var (
	CurrentStateID = StateID{Seq: 1}
	InvalidStateID = StateID{Seq: 1<<32 - 1}
	BypassStateID  = StateID{1<<32 - 1, [12]byte{255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255}}
)

// StateID appends a stateid4.
func (e *Encoder) StateID(id StateID) {
	e.Word(id.Seq)
	e.Fixed(id.Other[:])
}

// StateID returns a stateid4.
func (d *Decoder) StateID() (id StateID) {
	id.Seq = d.Word()
	copy(id.Other[:], d.Take(int64(len(id.Other))))
	return id
}

// A SessionID is a sessionid4. Append it with [Encoder.Fixed].
type SessionID [16]byte

// SessionID returns a sessionid4.
func (d *Decoder) SessionID() (id SessionID) {
	copy(id[:], d.Take(int64(len(id))))
	return id
}

// A Channel is the limits of one direction of a session (channel_attrs4). The
// sizes include the RPC header.
type Channel struct {
	MaxRequest, MaxResponse, MaxCached uint32
	MaxOps, Slots                      uint32
}

// Channel appends a channel_attrs4 with no header padding and no RDMA read depth.
func (e *Encoder) Channel(c Channel) {
	e.Words(0, c.MaxRequest, c.MaxResponse, c.MaxCached, c.MaxOps, c.Slots, 0)
}

// Channel returns a channel_attrs4.
func (d *Decoder) Channel() Channel {
	d.Word() // the header padding
	c := Channel{d.Word(), d.Word(), d.Word(), d.Word(), d.Word()}
	depths := d.Word()
	if depths > 1 {
		d.Fail(ErrTooLong)
	}
	d.Take(4 * int64(depths))
	return c
}

// Time4 appends an nfstime4.
func (e *Encoder) Time4(t time.Time) {
	e.Uint64(uint64(t.Unix()))
	e.Word(uint32(t.Nanosecond()))
}

// Time4 returns an nfstime4.
func (d *Decoder) Time4() time.Time { return time.Unix(int64(d.Uint64()), int64(d.Word())) }

// Time3 returns an nfstime3.
func (d *Decoder) Time3() time.Time { return time.Unix(int64(d.Word()), int64(d.Word())) }

var fileTypes = [...]fs.FileMode{
	0:           fs.ModeIrregular,
	TypeRegular: 0,
	TypeDir:     fs.ModeDir,
	TypeBlock:   fs.ModeDevice,
	TypeChar:    fs.ModeDevice | fs.ModeCharDevice,
	TypeSymlink: fs.ModeSymlink,
	TypeSocket:  fs.ModeSocket,
	TypeFIFO:    fs.ModeNamedPipe,
}

// ModeOfType returns the type bits for a type of file, or fs.ModeIrregular.
func ModeOfType(fileType uint32) fs.FileMode {
	if fileType >= uint32(len(fileTypes)) {
		return fs.ModeIrregular
	}
	return fileTypes[fileType]
}

// TypeOfMode returns a mode's type of file, or 0 if NFS has no such type.
func TypeOfMode(mode fs.FileMode) uint32 {
	for t := TypeRegular; t < len(fileTypes); t++ {
		if fileTypes[t] == mode.Type() {
			return uint32(t)
		}
	}
	return 0
}

var specialBits = [...]struct {
	mode fs.FileMode
	unix uint32
}{{fs.ModeSetuid, 0o4000}, {fs.ModeSetgid, 0o2000}, {fs.ModeSticky, 0o1000}}

// ModeOfPerm returns the mode for the twelve permission bits of Unix and NFS.
func ModeOfPerm(perm uint32) fs.FileMode {
	mode := fs.FileMode(perm).Perm()
	for _, bit := range specialBits {
		if perm&bit.unix != 0 {
			mode |= bit.mode
		}
	}
	return mode
}

// PermOfMode returns a mode's twelve permission bits.
func PermOfMode(mode fs.FileMode) uint32 {
	perm := uint32(mode.Perm())
	for _, bit := range specialBits {
		if mode&bit.mode != 0 {
			perm |= bit.unix
		}
	}
	return perm
}
