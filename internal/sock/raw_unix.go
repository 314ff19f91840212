//go:build linux || darwin

package sock

import (
	"cmp"
	"io"
	"net"
	"os"
	"syscall"

	"github.com/xprtrdma/xprtrdma/internal/spin"
)

// A raw socket makes its own non-blocking system calls, and waits in Go's poller.
// The arguments and results of its callbacks are fields, so that no call allocates.
type raw struct {
	conn syscall.RawConn

	onReadable func(fd uintptr) bool
	buf        Buffer // nil for a read that is not to wait
	room       []byte // of such a read
	got        int
	readErr    error
	policy     spin.Policy
	muted      bool // see mute

	onWritable func(fd uintptr) bool
	pieces     [][]byte
	records    []Record
	waiting    [1][]byte // the pieces of a write that is to wait
	aligned    bool      // what follows that write is to start a segment
	written    int
	writeErr   error

	onMSS func(fd uintptr)
	mss   int
}

func newRaw(conn net.Conn, noPolling bool) Socket {
	sc, ok := conn.(syscall.Conn)
	if !ok {
		return nil
	}
	rc, err := sc.SyscallConn()
	if err != nil {
		return nil
	}
	s := &raw{conn: rc, policy: spin.Policy{Off: noPolling}}
	s.onReadable, s.onWritable, s.onMSS = s.readOnce, s.writeOnce, s.queryMSS
	return s
}

func (s *raw) Read(buf Buffer, alone bool) (int, error) {
	s.buf, s.policy.Alone = buf, alone
	return s.read()
}

func (s *raw) TryRead(p []byte) (int, error) {
	s.buf, s.room = nil, p
	n, err := s.read()
	s.room = nil
	return n, err
}

func (s *raw) read() (int, error) {
	s.got = 0
	err := s.conn.Read(s.onReadable)
	s.policy.Got()
	if err == nil {
		err = s.readErr
	}
	return s.got, err
}

func (s *raw) readOnce(fd uintptr) bool {
	room := s.room
	if s.buf != nil {
		room = s.buf.Room()
	}
	for {
		n, err := sysRead(fd, room)
		switch {
		case err == syscall.EINTR:
			continue
		case err == syscall.EAGAIN && s.buf == nil:
		case err == syscall.EAGAIN:
			// The read after unmuting takes what came meanwhile, which may wake nobody.
			if polling := s.policy.Again(); polling || s.muted {
				if polling != s.muted {
					s.muted = polling
					mute(fd, polling)
				}
				continue
			}
			s.buf.Park()
			return false
		case err != nil:
			s.readErr = os.NewSyscallError("read", err)
		case n == 0:
			s.readErr = io.EOF
		default:
			s.got = n
		}
		return true
	}
}

func (s *raw) TryWrite(pieces [][]byte) (int, error) { return s.send(pieces, nil, false) }

func (s *raw) TryWriteRecords(pieces [][]byte, records []Record) (int, error) {
	return s.send(pieces, records, true)
}

func (s *raw) Write(p []byte) (int, error)       { return s.writeAll(p, false) }
func (s *raw) WriteRecord(p []byte) (int, error) { return s.writeAll(p, true) }

func (s *raw) writeAll(p []byte, aligned bool) (n int, err error) {
	for n < len(p) && err == nil {
		var m int
		s.waiting[0] = p[n:]
		m, err = s.send(s.waiting[:], nil, aligned)
		n += m
	}
	s.waiting[0] = nil
	return n, err
}

func (s *raw) send(pieces [][]byte, records []Record, aligned bool) (int, error) {
	s.pieces, s.records, s.aligned, s.written, s.writeErr = pieces, records, aligned, 0, nil
	err := s.conn.Write(s.onWritable)
	s.pieces, s.records = nil, nil
	return s.written, cmp.Or(err, s.writeErr)
}

func (s *raw) writeOnce(fd uintptr) bool {
	for {
		switch n, err := sysWrite(fd, s.pieces, s.records, s.aligned); err {
		case nil:
			s.written = n
		case syscall.EINTR:
			continue
		case syscall.EAGAIN:
			return s.waiting[0] == nil
		default:
			s.writeErr = os.NewSyscallError("write", err)
		}
		return true
	}
}

func (s *raw) MSS() int {
	s.mss = 0
	_ = s.conn.Control(s.onMSS) // the write that follows reports a closed socket
	return s.mss
}

func (s *raw) queryMSS(fd uintptr) {
	if n, err := syscall.GetsockoptInt(int(fd), syscall.IPPROTO_TCP, syscall.TCP_MAXSEG); err == nil {
		s.mss = n
	}
}
