package wire

import (
	"net/netip"
	"time"
)

// The connection manager's messages are datagrams of MADLen bytes between the
// queue pairs numbered CMQPN.
const (
	CMQPN  = 1
	CMQKey = 0x80010000
	MADLen = 256
)

// The room for a user's private data.
const (
	MaxREQData = 56
	MaxREPData = 196
)

// A Kind is the attribute ID of a CM message.
type Kind uint16

// The messages.
const (
	REQ  Kind = 0x10
	MRA  Kind = 0x11
	REJ  Kind = 0x12
	REP  Kind = 0x13
	RTU  Kind = 0x14
	DREQ Kind = 0x15
	DREP Kind = 0x16
)

// A Reason says why a REJ was sent.
type Reason uint16

// The reasons that this implementation sends or tells apart.
const (
	NoResources  Reason = 3
	TimedOut     Reason = 4
	Unsupported  Reason = 5
	BadCommID    Reason = 6
	NoListener   Reason = 8
	BadTransport Reason = 9
	Stale        Reason = 10
	BadGID       Reason = 12
	BadMTU       Reason = 26
	Consumer     Reason = 28
)

// A Subject is the message that a REJ or an MRA answers.
type Subject uint8

// The subjects.
const (
	AboutREQ Subject = iota
	AboutREP
	AboutOther
)

// A Timeout stands for 4.096 µs times two to its power.
type Timeout uint8

// Duration converts t.
func (t Timeout) Duration() time.Duration { return 4096 << (t & 31) }

// TimeoutOf returns the shortest timeout of at least d.
func TimeoutOf(d time.Duration) Timeout {
	t := Timeout(1)
	for t < 31 && t.Duration() < d {
		t++
	}
	return t
}

// A Message is a CM message. "Local" means its sender.
type Message struct {
	Kind              Kind
	Transaction       uint64
	LocalID, RemoteID uint32 // a REQ has no RemoteID

	// QPN is the sender's in a REQ or REP, and the receiver's in a DREQ.
	QPN uint32

	// In a REQ or REP.
	GUID               uint64
	PSN                uint32 // the first that the sender expects to receive
	ResponderResources uint8
	InitiatorDepth     uint8
	RNRRetry           uint8 // for the receiver's Sends

	// In a REQ.
	From, To     netip.AddrPort // invalid unless the service is in the RDMA IP CM's TCP port space
	Transport    uint8          // 0 is a reliable connection
	MTU          int            // 0 if the code is not valid
	Retry        uint8
	TrafficClass uint8

	// Timeout is the ACK timeout of a REQ, or the service timeout of an MRA.
	Timeout Timeout

	Subject Subject // in a REJ or MRA
	Reason  Reason  // in a REJ

	// Data is the private data of a REQ, REP or DREQ. Parse makes it point
	// into its input.
	Data []byte
}

const (
	madHeaderLen = 24
	madStart     = 0x01070203 // base version 1, class CM, class version 2, method Send
	tcpPortSpace = 0x0106

	// A Linux peer repeats its REP and DREQ at the interval that the REQ gives
	// for its sender, and at no other time. So that one is short: 0.5 s.
	localCMTimeout  = 17
	remoteCMTimeout = 20
	maxCMRetries    = 15
)

// Marshal encodes m.
func (m *Message) Marshal() []byte {
	mad := make([]byte, MADLen)
	be.PutUint32(mad, madStart)
	be.PutUint64(mad[8:], m.Transaction)
	be.PutUint16(mad[16:], uint16(m.Kind))
	b := mad[madHeaderLen:]
	be.PutUint32(b, m.LocalID)
	be.PutUint32(b[4:], m.RemoteID)
	switch m.Kind {
	case REQ:
		m.marshalREQ(b)
	case REP:
		be.PutUint32(b[12:], m.QPN<<8)
		be.PutUint32(b[20:], m.PSN<<8)
		b[24], b[25], b[27] = m.ResponderResources, m.InitiatorDepth, m.RNRRetry<<5
		be.PutUint64(b[28:], m.GUID)
		copy(b[36:], m.Data)
	case DREQ:
		be.PutUint32(b[8:], m.QPN<<8)
		copy(b[12:], m.Data)
	case MRA:
		b[8], b[9] = byte(m.Subject)<<6, byte(m.Timeout)<<3
	case REJ:
		b[8] = byte(m.Subject) << 6
		be.PutUint16(b[10:], uint16(m.Reason))
		if m.Reason == TimedOut { // the receiver finds the connection by this
			b[9] = 8 << 1
			be.PutUint64(b[12:], m.GUID)
		}
	}
	return mad
}

func (m *Message) marshalREQ(b []byte) {
	be.PutUint64(b[8:], tcpPortSpace<<16|uint64(m.To.Port()))
	be.PutUint64(b[16:], m.GUID)
	be.PutUint32(b[32:], m.QPN<<8|uint32(m.ResponderResources))
	b[39], b[43] = m.InitiatorDepth, remoteCMTimeout<<3|m.Transport&3<<1
	be.PutUint32(b[44:], m.PSN<<8|localCMTimeout<<3|uint32(m.Retry&7))
	be.PutUint16(b[48:], defaultPKey)
	b[50], b[51] = m.RNRRetry&7, maxCMRetries<<4
	for mtu := MinMTU; mtu <= m.MTU; mtu *= 2 {
		b[50] += 1 << 4
	}
	be.PutUint32(b[52:], 0xffffffff) // RoCE has no LIDs
	from, to := m.From.Addr().As16(), m.To.Addr().As16()
	copy(b[56:], from[:])
	copy(b[72:], to[:])
	b[92], b[93], b[95] = m.TrafficClass, 64, byte(m.Timeout)<<3

	ip := b[140:]
	ip[1] = 6 << 4
	if m.To.Addr().Is4() {
		ip[1] = 4 << 4
		clear(from[:12])
		clear(to[:12])
	}
	be.PutUint16(ip[2:], m.From.Port())
	copy(ip[4:], from[:])
	copy(ip[20:], to[:])
	copy(ip[36:], m.Data)
}

// Parse decodes a MAD, and reports whether it is a CM message of a known kind.
func (m *Message) Parse(mad []byte) bool {
	if len(mad) != MADLen || be.Uint32(mad) != madStart {
		return false
	}
	b := mad[madHeaderLen:]
	*m = Message{
		Kind:        Kind(be.Uint16(mad[16:])),
		Transaction: be.Uint64(mad[8:]),
		LocalID:     be.Uint32(b),
		RemoteID:    be.Uint32(b[4:]),
	}
	switch m.Kind {
	case REQ:
		m.parseREQ(b)
	case REP:
		m.QPN, m.PSN = be.Uint32(b[12:])>>8, be.Uint32(b[20:])>>8
		m.ResponderResources, m.InitiatorDepth, m.RNRRetry = b[24], b[25], b[27]>>5
		m.GUID, m.Data = be.Uint64(b[28:]), b[36:]
	case DREQ:
		m.QPN, m.Data = be.Uint32(b[8:])>>8, b[12:]
	case MRA:
		m.Subject, m.Timeout = Subject(b[8]>>6), Timeout(b[9]>>3)
	case REJ:
		m.Subject, m.Reason = Subject(b[8]>>6), Reason(be.Uint16(b[10:]))
	case RTU, DREP:
	default:
		return false
	}
	return true
}

func (m *Message) parseREQ(b []byte) {
	m.RemoteID, m.GUID = 0, be.Uint64(b[16:])
	m.QPN, m.ResponderResources, m.InitiatorDepth = be.Uint32(b[32:])>>8, b[35], b[39]
	m.Transport, m.PSN, m.Retry, m.RNRRetry = b[43]>>1&3, be.Uint32(b[44:])>>8, b[47]&7, b[50]&7
	if code := b[50] >> 4; code >= 1 && code <= 5 {
		m.MTU = MinMTU << (code - 1)
	}
	m.TrafficClass, m.Timeout = b[92], Timeout(b[95]>>3)

	service, ip := be.Uint64(b[8:]), b[140:]
	m.Data = ip[36:]
	var from, to netip.Addr
	switch version := ip[1] >> 4; {
	case service>>16 != tcpPortSpace || ip[0] != 0:
		return
	case version == 4:
		from, to = netip.AddrFrom4([4]byte(ip[16:])), netip.AddrFrom4([4]byte(ip[32:]))
	case version == 6:
		from, to = netip.AddrFrom16([16]byte(ip[4:])), netip.AddrFrom16([16]byte(ip[20:]))
	default:
		return
	}
	m.From, m.To = netip.AddrPortFrom(from, be.Uint16(ip[2:])), netip.AddrPortFrom(to, uint16(service))
}

// QuotedID returns the sender's communication ID from the start of a UDP
// payload that an ICMP error quotes, if that is a CM message.
func QuotedID(b []byte) (id uint32, ok bool) {
	const at = BTHLen + 8 + madHeaderLen
	if qpn, _ := QuotedQPN(b); qpn != CMQPN || len(b) < at+4 {
		return 0, false
	}
	return be.Uint32(b[at:]), true
}

// QuotedQPN returns the destination queue pair from such a quote.
func QuotedQPN(b []byte) (qpn uint32, ok bool) {
	if len(b) < BTHLen {
		return 0, false
	}
	return be.Uint32(b[4:]) & Mask24, true
}
