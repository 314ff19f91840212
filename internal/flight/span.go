package flight

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	oteltrace "go.opentelemetry.io/otel/trace"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// ConnectionSpan is the name of the span that covers a connection's life.
const ConnectionSpan = "rpcrdma.connection"

// The attributes that hold the fields of a [Conn] and of a [Request].
const (
	ProviderKey     = attribute.Key("rdma.provider")
	RegistrationKey = attribute.Key("rdma.registration")

	QueueIDKey      = attribute.Key("rdma.cq.id")
	CompletionIDKey = attribute.Key("rdma.completion.id")
	StatusKey       = attribute.Key("rdma.wc.status")
	BytesKey        = attribute.Key("rdma.bytes")
	RKeyKey         = attribute.Key("rdma.rkey")
	InvalidatedKey  = attribute.Key("rdma.invalidated_rkey")
	EmulatedKey     = attribute.Key("rdma.emulated")
)

// Conn has the fields of trace.Conn, which converts to it.
type Conn struct {
	Provider, Registration string
	LocalAddr, RemoteAddr  netip.AddrPort
	Server                 string
}

// ConnOf describes the connection of a queue pair.
func ConnOf(info verbs.Info) *Conn {
	return &Conn{Provider: info.Provider.Name(), Registration: info.Registration, LocalAddr: info.LocalAddr, RemoteAddr: info.RemoteAddr}
}

// Lane returns the connection's lane in a [Ring].
func (c *Conn) Lane() uint16 { return c.LocalAddr.Port() + 2*c.RemoteAddr.Port() }

// Attributes returns the attributes of the connection's span.
func (c *Conn) Attributes() []attribute.KeyValue {
	attrs := c.AppendShared(nil)
	if c.Registration != "" {
		attrs = append(attrs, RegistrationKey.String(c.Registration))
	}
	return attrs
}

// AppendShared appends the attributes that the connection's calls have too.
func (c *Conn) AppendShared(attrs []attribute.KeyValue) []attribute.KeyValue {
	if c.Provider == "tcp" {
		attrs = append(attrs, semconv.NetworkTransportTCP)
	} else if c.Provider != "" {
		attrs = append(attrs, ProviderKey.String(c.Provider))
	}
	if c.RemoteAddr.IsValid() {
		attrs = append(attrs, semconv.NetworkPeerAddress(c.RemoteAddr.Addr().String()), semconv.NetworkPeerPort(int(c.RemoteAddr.Port())))
	}
	if host, service, err := net.SplitHostPort(c.Server); err == nil {
		attrs = append(attrs, semconv.ServerAddress(host))
		if port, err := strconv.Atoi(service); err == nil {
			attrs = append(attrs, semconv.ServerPort(port))
		}
	}
	return attrs
}

// AppendLocal appends the local address, which tells a client's connections apart.
func (c *Conn) AppendLocal(attrs []attribute.KeyValue) []attribute.KeyValue {
	if !c.LocalAddr.IsValid() {
		return attrs
	}
	return append(attrs, semconv.NetworkLocalAddress(c.LocalAddr.Addr().String()), semconv.NetworkLocalPort(int(c.LocalAddr.Port())))
}

// Request has the fields of trace.Completion, which converts to it.
type Request[Kind fmt.Stringer, Time ~int64] struct {
	Kind                     Kind
	Status                   verbs.Status
	Silent, Emulated         bool
	CID                      verbs.CID
	Bytes, RKey, Invalidated uint32
	Posted, Completed        Time
}

// Complete adds to the request what its completion says.
func (r *Request[Kind, Time]) Complete(wc *verbs.WC, now int64) {
	r.CID, r.Status, r.Completed = wc.CID, wc.Status, Time(now)
	if wc.Status != verbs.StatusSuccess {
		return
	}
	r.Emulated = wc.Flags&verbs.Emulated != 0
	if wc.Op == verbs.OpRecv || wc.Op == verbs.OpRecvWriteImm {
		r.Bytes = uint32(wc.Len)
	}
	if wc.Flags&verbs.WithInv != 0 {
		r.Invalidated = wc.InvalidatedKey
	}
}

// Name returns the name of the request's span.
func (r *Request[Kind, Time]) Name() string {
	if r.Silent {
		return "post_" + strings.TrimPrefix(r.Kind.String(), "wc_")
	}
	return r.Kind.String()
}

// Last is when the last was seen of the request.
func (r *Request[Kind, Time]) Last() int64 {
	if r.Silent {
		return int64(r.Posted)
	}
	return int64(r.Completed)
}

// Attributes returns the attributes of the request's span.
func (r *Request[Kind, Time]) Attributes() []attribute.KeyValue {
	attrs := append(make([]attribute.KeyValue, 0, 6), QueueIDKey.Int64(int64(r.CID.Queue)), CompletionIDKey.Int64(int64(r.CID.Completion)))
	if !r.Silent {
		attrs = append(attrs, StatusKey.String(r.Status.String()))
	}
	attrs = append(attrs, BytesKey.Int64(int64(r.Bytes)))
	if r.RKey != 0 {
		attrs = append(attrs, RKeyKey.Int64(int64(r.RKey)))
	}
	if r.Invalidated != 0 {
		attrs = append(attrs, InvalidatedKey.Int64(int64(r.Invalidated)))
	}
	if r.Emulated {
		attrs = append(attrs, EmulatedKey.Bool(true))
	}
	return attrs
}

// Span makes the request's span, as a child of the one in ctx.
func (r *Request[Kind, Time]) Span(ctx context.Context, tracer oteltrace.Tracer) {
	first := cmp.Or(int64(r.Posted), r.Last())
	start := Wall(first)
	_, span := tracer.Start(ctx, r.Name(), oteltrace.WithTimestamp(start), oteltrace.WithAttributes(r.Attributes()...))
	if r.Status != verbs.StatusSuccess && r.Status != verbs.StatusFlushed {
		span.SetStatus(codes.Error, r.Status.String())
	}
	span.End(oteltrace.WithTimestamp(start.Add(time.Duration(r.Last() - first))))
}
