// Package sock does the I/O of an open stream connection for a transport that
// counts system calls and wake-ups. A reader may poll before it sleeps, and holds
// no buffer while it sleeps. A writer may try a write that never waits.
package sock

import "net"

// MaxPieces is the most pieces that one write takes. It is half of IOV_MAX.
const MaxPieces = 512

// A Socket has one reader, and one writer at a time. The deadlines and the Close
// of its connection interrupt both.
type Socket interface {
	// Read waits for bytes, puts them at the start of what buf.Room last returned,
	// and says how many they are. alone is as in spin.Policy.
	Read(buf Buffer, alone bool) (int, error)

	// TryRead reads what has come, which may be nothing, without waiting.
	TryRead(p []byte) (int, error)

	// TryWrite writes as much of pieces as it can without waiting, which may be
	// nothing. No piece may be empty. The next write must go on where it stopped.
	TryWrite(pieces [][]byte) (int, error)

	// Write waits until it has written all of p.
	Write(p []byte) (int, error)
}

// A Buffer gives a reader memory for as long as it is awake.
type Buffer interface {
	// Room returns the space for the next bytes, which is not empty.
	Room() []byte

	// Park says that the reader may sleep now, and uses no room until it has
	// asked again. It may come with no Room before it.
	Park()
}

// A Segmenter is a Socket on TCP that can choose where segments start. On macOS
// it cannot quite, and writes records as it does any bytes.
type Segmenter interface {
	Socket

	// MSS returns the most bytes that TCP now puts in a segment, or 0.
	MSS() int

	// TryWriteRecords is TryWrite, and has each record start a segment.
	TryWriteRecords(pieces [][]byte, records []Record) (int, error)

	// WriteRecord is Write, and has what follows p start a segment.
	WriteRecord(p []byte) (int, error)
}

// A Record is a run of whole pieces. It is given by its end: how many bytes and how
// many pieces there are from the start of the write.
type Record struct{ Bytes, Pieces int }

// New returns the socket of conn. It is a fast one on Linux and macOS if conn has a
// SyscallConn method, or is a TLS connection on [ForTLS] of such a one. Otherwise it
// is the one that [Portable] returns.
func New(conn net.Conn, noPolling bool) Socket {
	if s := newSecure(conn, noPolling); s != nil {
		return s
	}
	if s := newRaw(conn, noPolling); s != nil {
		return s
	}
	return Portable(conn)
}

// Portable returns a socket that uses only the methods of net.Conn. It does not
// poll, and its TryWrite writes nothing.
func Portable(conn net.Conn) Socket { return &portable{Conn: conn} }

type portable struct {
	net.Conn
	idle   [4096]byte // takes the reads that may wait long, in place of the caller's buffer
	unread []byte     // the part of idle that the caller had no room for
	busy   bool       // the last read filled idle, so more is likely on its way
}

func (s *portable) Read(buf Buffer, _ bool) (int, error) {
	switch {
	case len(s.unread) > 0:
	case s.busy:
		s.busy = false
		return s.Conn.Read(buf.Room())
	default:
		buf.Park()
		n, err := s.Conn.Read(s.idle[:])
		if n == 0 {
			return 0, err
		}
		s.unread, s.busy = s.idle[:n], n == len(s.idle)
	}
	return s.TryRead(buf.Room())
}

func (s *portable) TryRead(p []byte) (int, error) {
	n := copy(p, s.unread)
	s.unread = s.unread[n:]
	return n, nil
}

func (s *portable) TryWrite([][]byte) (int, error) { return 0, nil }
