package xprt_test

import (
	"context"
	"reflect"
	"testing"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// These types forward the methods of an interface of package verbs, and have no others.
type (
	wrappedProvider struct{ verbs.Provider }
	wrappedListener struct {
		verbs.Listener
		p verbs.Provider
	}
	wrappedRequest struct {
		verbs.ConnRequest
		p verbs.Provider
	}
	wrappedQP struct {
		verbs.QP
		p verbs.Provider
	}
	wrappedMR struct{ verbs.MR }
)

func (p wrappedProvider) Resolve(ctx context.Context, addr string, cfg verbs.QPConfig) (verbs.QP, error) {
	qp, err := p.Provider.Resolve(ctx, addr, cfg)
	if err != nil {
		return nil, err
	}
	return wrappedQP{qp, p}, nil
}

func (p wrappedProvider) Listen(ctx context.Context, addr string) (verbs.Listener, error) {
	l, err := p.Provider.Listen(ctx, addr)
	if err != nil {
		return nil, err
	}
	return wrappedListener{l, p}, nil
}

func withProvider(info verbs.Info, p verbs.Provider) verbs.Info {
	info.Provider = p
	return info
}

func (l wrappedListener) Info() verbs.Info { return withProvider(l.Listener.Info(), l.p) }
func (r wrappedRequest) Info() verbs.Info  { return withProvider(r.ConnRequest.Info(), r.p) }
func (q wrappedQP) Info() verbs.Info       { return withProvider(q.QP.Info(), q.p) }

func (l wrappedListener) Accept(ctx context.Context) (verbs.ConnRequest, error) {
	req, err := l.Listener.Accept(ctx)
	if err != nil {
		return nil, err
	}
	return wrappedRequest{req, l.p}, nil
}

func (r wrappedRequest) Open(cfg verbs.QPConfig) (verbs.QP, error) {
	qp, err := r.ConnRequest.Open(cfg)
	if err != nil {
		return nil, err
	}
	return wrappedQP{qp, r.p}, nil
}

func (q wrappedQP) AllocMR() (verbs.MR, error) {
	mr, err := q.QP.AllocMR()
	if err != nil {
		return nil, err
	}
	return &wrappedMR{mr}, nil
}

// PostSend gives the queue pair its own MRs back, as it must a request's every handle.
func (q wrappedQP) PostSend(chain *verbs.SendWR) (*verbs.SendWR, error) {
	for wr := chain; wr != nil; wr = wr.Next {
		if mr, ok := wr.MR.(*wrappedMR); ok {
			wr.MR = mr.MR
		}
	}
	return q.QP.PostSend(chain)
}

// A wrappedHandler forwards an InlineHandler, with a Response's memory wrapped too.
type wrappedHandler struct{ xprt.InlineHandler }

func (h wrappedHandler) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	copied := *req
	resp.Memory = struct{ xprt.ReplyMemory }{resp.Memory}
	h.InlineHandler.ServeRPC(ctx, &copied, resp)
}

// The whole suite holds with every interface of a provider wrapped. That includes the cases
// which count allocations and idle memory, and so would notice a fast path that was lost.
func TestTransportThroughWrappers(t *testing.T) {
	n := networks()[0]
	open := n.open
	n.open = func(tiny bool) (verbs.Provider, string) {
		p, host := open(tiny)
		return wrappedProvider{p}, host
	}
	runSuite(t, n)
}

// Wrappers change neither what the two ends agree on nor what they do for the same calls.
func TestWrappersChangeNothing(t *testing.T) {
	type outcome struct {
		conn           xprt.ConnInfo
		client, server xprt.Stats
	}
	play := func(e *env, handler xprt.Handler) outcome {
		server := &xprt.Server{Handler: handler}
		c := e.dial(e.serve(server), nil)
		for _, size := range []int{0, 4096, 9001, 1 << 20} {
			for _, procedure := range dataProcedures {
				e.call(c, procedure, size)
			}
		}
		o := outcome{conn: c.Conns()[0], client: c.Stats()}
		e.must(server.Shutdown(e.ctx))
		o.server, o.conn.Verbs = server.Stats(), verbs.Info{Caps: o.conn.Verbs.Caps, Registration: o.conn.Verbs.Registration}
		for _, s := range []*xprt.Stats{&o.client, &o.server} { // These depend on timing.
			s.Completions, s.Flushed, s.Retransmits, s.SocketDrops = 0, 0, 0, 0
		}
		return o
	}
	for _, n := range networks() {
		t.Run(n.name, func(t *testing.T) {
			plain := play(newEnv(t, n), new(testprog.Handler))
			e := newEnv(t, n)
			e.provider = wrappedProvider{e.provider}
			if wrapped := play(e, wrappedHandler{new(testprog.Handler)}); !reflect.DeepEqual(plain, wrapped) {
				t.Errorf("plain:   %+v\nwrapped: %+v", plain, wrapped)
			}
		})
	}
}
