package oncrpc

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// A Procedure says which calls a handler takes.
type Procedure struct {
	Program, Version, Number uint32

	// Inline declares that the handler is quick and never blocks. See
	// [xprt.InlineHandler].
	Inline bool

	// Borrow lets the opaques in an argument that goxdr generated refer to the
	// call's own buffers, as a [Payload] does, which saves a copy of each. They
	// are then valid only until the reply has left.
	Borrow bool
}

// A Mux is an [xprt.InlineHandler] that hands each call to its procedure's
// handler. It answers procedure 0 of each version that has a handler, and
// refuses other calls, and other flavors than AUTH_NONE and AUTH_SYS, with the
// right RPC error. The zero Mux is ready, and handlers may be added at any time.
type Mux struct {
	// OnError, if set, is told why a call got SYSTEM_ERR in place of its
	// handler's own error, or GARBAGE_ARGS from the decoder.
	OnError func(req *Request, err error)

	mu     sync.Mutex // held to replace routes
	routes atomic.Pointer[routes]
}

var _ xprt.InlineHandler = (*Mux)(nil)

// routes never change once they are published.
type routes struct {
	procedures map[rpcmsg.Method]route
	versions   map[uint32]VersionError // by program
}

type route struct {
	serve  func(context.Context, *Request) error // nil for a NULL that the Mux answers
	inline bool
	borrow bool
}

// Handle adds a handler with a typed argument and result; struct{} is void. It
// fills in result, or returns an error: one of this package's refusals goes to
// the caller as it is, and any other as SYSTEM_ERR. Handle panics if a type has
// no XDR form or the procedure has a handler.
func Handle[Args, Result any](m *Mux, p Procedure, handler func(ctx context.Context, req *Request, args *Args, result *Result) error) {
	argsCodec, argsErr := codecOf(reflect.TypeFor[Args]())
	resultCodec, resultErr := codecOf(reflect.TypeFor[Result]())
	err := errors.Join(argsErr, resultErr)
	if err == nil {
		err = errors.Join(argsCodec.noDecode, resultCodec.noEncode)
	}
	if err != nil {
		panic("oncrpc: " + err.Error())
	}
	if handler == nil {
		panic("oncrpc: nil handler")
	}
	m.HandleRaw(p, func(ctx context.Context, req *Request) error {
		// One allocation serves both. They are not pooled, since a handler may keep them.
		values := new(struct {
			args   Args
			result Result
		})
		if err := req.decode(target{argsCodec, reflect.ValueOf(&values.args)}); err != nil {
			return err
		}
		if err := handler(ctx, req, &values.args, &values.result); err != nil {
			return err
		}
		req.beginResult()
		if err := req.encoder.value(resultCodec.plan, unsafe.Pointer(&values.result)); err != nil {
			return req.endResult(inType(resultCodec.typ, err))
		}
		return req.endResult(nil)
	})
}

// HandleRaw is [Handle] for a handler that does its own XDR.
func (m *Mux) HandleRaw(p Procedure, handler func(ctx context.Context, req *Request) error) {
	if handler == nil {
		panic("oncrpc: nil handler")
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	old := m.current()
	method := rpcmsg.Method{Program: p.Program, Version: p.Version, Procedure: p.Number}
	if old.procedures[method].serve != nil {
		panic(fmt.Sprintf("oncrpc: program %d version %d procedure %d has a handler already", p.Program, p.Version, p.Number))
	}
	r := &routes{map[rpcmsg.Method]route{nullOf(method): {inline: true}}, map[uint32]VersionError{}}
	maps.Copy(r.procedures, old.procedures)
	maps.Copy(r.versions, old.versions)
	r.procedures[method] = route{handler, p.Inline, p.Borrow}
	offer, known := r.versions[p.Program]
	if !known {
		offer.Low = p.Version
	}
	r.versions[p.Program] = VersionError{Low: min(offer.Low, p.Version), High: max(offer.High, p.Version)}
	m.routes.Store(r)
}

var noRoutes routes

func (m *Mux) current() *routes {
	if r := m.routes.Load(); r != nil {
		return r
	}
	return &noRoutes
}

func nullOf(m rpcmsg.Method) rpcmsg.Method {
	m.Procedure = 0
	return m
}

// Inline reports whether the procedure was declared so.
func (m *Mux) Inline(program, version, procedure uint32) bool {
	return m.current().procedures[rpcmsg.Method{Program: program, Version: version, Procedure: procedure}].inline
}

var requests = sync.Pool{New: func() any { return new(Request) }}

// ServeRPC answers a call.
func (m *Mux) ServeRPC(ctx context.Context, raw *xprt.Request, resp *xprt.Response) {
	var call rpcmsg.Call
	offset, err := call.Parse(raw.Msg)
	if err != nil {
		refuse(resp, call.Refusal(err))
		return
	}
	req := requests.Get().(*Request)
	req.XID, req.Program, req.Version, req.Procedure, req.ArgsOffset = call.XID, call.Program, call.Version, call.Procedure, offset
	req.Raw, req.Response, req.mux = raw, resp, m
	if err := m.serve(ctx, req, &call); err != nil {
		header, isRefusal := headerFor(err)
		if !isRefusal {
			m.report(req, err)
		}
		header.XID = call.XID
		refuse(resp, header)
	}
	req.Raw, req.Response, req.Cred, req.mux = nil, nil, nil, nil
	if !race.Enabled { // so that the detector catches a handler that keeps it
		requests.Put(req)
	}
}

// refuse replaces whatever resp holds with a header.
func refuse(resp *xprt.Response, header rpcmsg.Reply) {
	clear(resp.Payloads)
	resp.Msg, resp.Payloads = header.Append(nil), resp.Payloads[:0] // Msg may now be a handler's own buffer
}

func (m *Mux) serve(ctx context.Context, req *Request, call *rpcmsg.Call) error {
	switch {
	case call.Cred.Flavor == rpcmsg.AuthSys:
		if req.cred.UnmarshalBinary(call.Cred.Body) != nil {
			return AuthBadCred
		}
		req.Cred = &req.cred
	case call.Cred.Flavor != rpcmsg.AuthNone:
		return AuthRejectedCred
	}

	routes := m.current()
	route, ok := routes.procedures[call.Method]
	if !ok {
		return routes.refusal(call.Method)
	}
	req.Response.Msg = rpcmsg.AppendAccepted(req.Response.Msg, call.XID, rpcmsg.Success)
	if route.serve == nil {
		return nil
	}
	req.borrow = route.borrow
	return route.serve(ctx, req)
}

// refusal says which part of a method that has no route is unknown.
func (r *routes) refusal(m rpcmsg.Method) error {
	if _, ok := r.procedures[nullOf(m)]; ok {
		return ErrProcUnavail
	}
	if offer, ok := r.versions[m.Program]; ok {
		return offer
	}
	return ErrProgUnavail
}

func (m *Mux) report(req *Request, err error) {
	if m != nil && m.OnError != nil {
		m.OnError(req, err)
	}
}
