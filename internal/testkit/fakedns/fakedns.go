// Package fakedns answers a test's DNS queries, without a network.
package fakedns

import (
	"context"
	"encoding/binary"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"

	"golang.org/x/net/dns/dnsmessage"
)

// Answer makes every name resolve to the IPv4 address that next gives for the nth
// query, counting from 0. It replaces net.DefaultResolver until the test ends, so the
// test must not be a parallel one.
func Answer(t testing.TB, next func(n int) netip.Addr) {
	var queries atomic.Int32
	answer := func(conn net.Conn) {
		defer conn.Close()
		buf := make([]byte, 512)
		n, _ := conn.Read(buf)
		var m dnsmessage.Message
		if n < 2 || m.Unpack(buf[2:n]) != nil {
			return
		}
		m.Response, m.RecursionAvailable, m.Additionals = true, true, nil
		if q := m.Questions[0]; q.Type == dnsmessage.TypeA {
			node := &dnsmessage.AResource{A: next(int(queries.Add(1) - 1)).As4()}
			m.Answers = []dnsmessage.Resource{{Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class}, Body: node}}
		}
		if reply, err := m.Pack(); err == nil {
			_, _ = conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...))
		}
	}
	before := net.DefaultResolver
	t.Cleanup(func() { net.DefaultResolver = before })
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		near, far := net.Pipe()
		go answer(far)
		return near, nil
	}}
}
