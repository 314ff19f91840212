package sock

import (
	"crypto/tls"
	"errors"
	"net"
	"os"
	"sync"
)

// ForTLS returns a connection to give to tls.Client or tls.Server in place of conn.
// Once the handshake is over, [New] makes a fast socket of that TLS connection.
// From then on only the socket may read and write, and Close sends no closing alert.
func ForTLS(conn net.Conn) net.Conn { return &underTLS{Conn: conn} }

const (
	// recordSize is the most plain text in a TLS record.
	recordSize = 16 << 10

	// sealedBytes is about how much cipher text one system call moves.
	sealedBytes = 128 << 10

	// maxUnsent bounds the cipher text that waits for a peer which reads nothing, yet
	// keeps asking for new keys.
	maxUnsent = 4 * sealedBytes
)

type (
	plainBuffer  [recordSize]byte
	sealedBuffer [sealedBytes + 2*recordSize + 1024]byte
)

var (
	plainBuffers  = sync.Pool{New: func() any { return new(plainBuffer) }}
	sealedBuffers = sync.Pool{New: func() any { return new(sealedBuffer) }}

	errUnread = errors.New("the peer asks for TLS messages and does not read them")
)

// underTLS is what package tls takes for the network. After the handshake it never
// waits: it reads from and writes to memory, which a secure socket fills and empties.
type underTLS struct {
	net.Conn
	detached bool // the handshake is over

	in       []byte // cipher text that package tls has yet to take
	inBuffer *sealedBuffer

	mu        sync.Mutex // for these, since the reader may write an alert
	out       []byte     // cipher text that has yet to be sent
	outBuffer *sealedBuffer
}

// NetConn returns the connection underneath, as that of a tls.Conn does.
func (u *underTLS) NetConn() net.Conn { return u.Conn }

// Read says that there is nothing with the error of a deadline, which is the one
// after which a TLS connection can be read again.
func (u *underTLS) Read(p []byte) (int, error) {
	switch {
	case !u.detached:
		return u.Conn.Read(p)
	case len(u.in) == 0:
		return 0, os.ErrDeadlineExceeded
	}
	n := copy(p, u.in)
	u.in = u.in[n:]
	return n, nil
}

func (u *underTLS) Write(p []byte) (int, error) {
	if !u.detached {
		return u.Conn.Write(p)
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if len(u.out) > maxUnsent {
		return 0, errUnread
	}
	if u.outBuffer == nil {
		u.outBuffer = sealedBuffers.Get().(*sealedBuffer)
		u.out = u.outBuffer[:0]
	}
	u.out = append(u.out, p...)
	return len(p), nil
}

// unsent drops n bytes of the cipher text that was to be sent, and returns the rest.
func (u *underTLS) unsent(n int) []byte {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.out = u.out[n:]; len(u.out) == 0 && u.outBuffer != nil {
		sealedBuffers.Put(u.outBuffer)
		u.out, u.outBuffer = nil, nil
	}
	return u.out
}

// A secure socket runs TLS over another socket.
type secure struct {
	tls   *tls.Conn
	under *underTLS
	inner Socket

	plain   Buffer // of the Read in progress
	drained bool   // package tls has no whole record left

	// owed says that the last byte to be sealed has not been reported as written,
	// because some cipher text is unsent. That makes the caller come back with it.
	owed  bool
	piece [1][]byte
}

func newSecure(conn net.Conn, noPolling bool) Socket {
	c, ok := conn.(*tls.Conn)
	if !ok {
		return nil
	}
	under, ok := c.NetConn().(*underTLS)
	if !ok {
		return nil
	}
	under.detached = true
	return &secure{tls: c, under: under, inner: New(under.Conn, noPolling)}
}

// Room implements Buffer for the inner socket.
func (s *secure) Room() []byte {
	u := s.under
	if u.inBuffer == nil {
		u.inBuffer = sealedBuffers.Get().(*sealedBuffer)
	}
	return u.inBuffer[:]
}

// Park implements Buffer for the inner socket.
func (s *secure) Park() {
	if u := s.under; u.inBuffer != nil {
		sealedBuffers.Put(u.inBuffer)
		u.in, u.inBuffer = nil, nil
	}
	s.plain.Park()
}

func (s *secure) Read(buf Buffer, alone bool) (int, error) {
	for s.plain = buf; ; {
		if s.drained {
			n, err := s.inner.Read(s, alone)
			if err != nil {
				return 0, err
			}
			s.under.in = s.Room()[:n]
		}
		if n, err := s.open(buf.Room()); n > 0 || err != nil {
			return n, err
		}
	}
}

func (s *secure) TryRead(p []byte) (int, error) {
	if s.drained {
		n, err := s.inner.TryRead(s.Room())
		if n == 0 {
			return 0, err
		}
		s.under.in = s.Room()[:n]
	}
	return s.open(p)
}

// open decrypts as much as there is, or as p holds.
func (s *secure) open(p []byte) (n int, err error) {
	for n < len(p) && err == nil {
		var m int
		m, err = s.tls.Read(p[n:])
		n += m
	}
	if s.drained = err == os.ErrDeadlineExceeded; s.drained || n > 0 {
		return n, nil // Any other error comes again.
	}
	return 0, err
}

func (s *secure) TryWrite(pieces [][]byte) (int, error) { return s.write(pieces, false) }

func (s *secure) Write(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	return s.write([][]byte{p}, true)
}

// write seals and sends by turns, until all is sent or the inner socket is full.
func (s *secure) write(pieces [][]byte, wait bool) (n int, err error) {
	src := source{pieces: pieces}
	if s.owed {
		src.take(1)
		n = 1
	}
	for {
		for limit := n + sealedBytes; n < limit && src.more() && !s.owed; {
			sealed, err := s.sealRecord(&src)
			if n += sealed; err != nil {
				return n, err
			}
		}
		sent, err := s.flush(wait)
		if s.owed = !sent; s.owed {
			return n - 1, err
		}
		if !src.more() {
			return n, nil
		}
	}
}

// sealRecord makes a record of the next bytes. It gathers short pieces, since a
// record for each would cost more than the copy.
func (s *secure) sealRecord(src *source) (int, error) {
	p := src.take(recordSize)
	if len(p) == recordSize || !src.more() {
		return s.tls.Write(p)
	}
	buf := plainBuffers.Get().(*plainBuffer)
	defer plainBuffers.Put(buf)
	n := copy(buf[:], p)
	for n < recordSize && src.more() {
		n += copy(buf[n:], src.take(recordSize-n))
	}
	return s.tls.Write(buf[:n])
}

// flush sends the cipher text, and reports whether all of it has gone.
func (s *secure) flush(wait bool) (sent bool, err error) {
	out := s.under.unsent(0)
	var n int
	switch {
	case len(out) == 0:
	case wait:
		n, err = s.inner.Write(out)
	default:
		s.piece[0] = out
		n, err = s.inner.TryWrite(s.piece[:])
		s.piece[0] = nil
	}
	s.under.unsent(n)
	return n == len(out), err
}

// A source yields the bytes of pieces in order.
type source struct {
	rest   []byte // of the piece under way
	pieces [][]byte
}

func (s *source) more() bool { return len(s.rest) > 0 || len(s.pieces) > 0 }

// take returns the next bytes that lie together, and at most n of them.
func (s *source) take(n int) (p []byte) {
	if len(s.rest) == 0 {
		s.rest, s.pieces = s.pieces[0], s.pieces[1:]
	}
	n = min(n, len(s.rest))
	p, s.rest = s.rest[:n], s.rest[n:]
	return p
}
