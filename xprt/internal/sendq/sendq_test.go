package sendq_test

import (
	"slices"
	"sync"
	"testing"

	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/sendq"
)

type owner struct{ sync.Mutex }

func (o *owner) UnlockAndRun() { o.Unlock() }

// A recorder notes each chain, naming a request by its RemoteAddr.
type recorder struct {
	verbs.QP
	chains [][]uint64
}

func (*recorder) Info() verbs.Info {
	return verbs.Info{Provider: memlink.New(), Caps: verbs.Caps{SendDepth: 64}}
}

func (r *recorder) PostSend(wr *verbs.SendWR) (*verbs.SendWR, error) {
	var chain []uint64
	for ; wr != nil; wr = wr.Next {
		chain = append(chain, wr.RemoteAddr)
	}
	r.chains = append(r.chains, chain)
	return nil, nil
}

// PostRecv notes a chain of Receives as its length, plus 100.
func (r *recorder) PostRecv(wr *verbs.RecvWR) (*verbs.RecvWR, error) {
	n := uint64(100)
	for ; wr != nil; wr = wr.Next {
		n++
	}
	r.chains = append(r.chains, []uint64{n})
	return nil, nil
}

// Each completion has its Receive posted again, and is answered with an early
// request and an ordinary one, numbered from 0.
func TestBatch(t *testing.T) {
	var (
		last     = verbs.WC{}
		followed = verbs.WC{Flags: verbs.Followed}
		failed   = verbs.WC{Flags: verbs.Followed, Status: verbs.StatusFlushed}
	)
	for name, c := range map[string]struct {
		completions []verbs.WC
		want        [][]uint64
	}{
		"no batch":    {[]verbs.WC{last, last}, [][]uint64{{101}, {0, 1}, {101}, {2, 3}}},
		"one batch":   {[]verbs.WC{followed, followed, last}, [][]uint64{{103}, {0, 2, 4, 1, 3, 5}}},
		"two batches": {[]verbs.WC{followed, last, followed, last}, [][]uint64{{102}, {0, 2, 1, 3}, {102}, {4, 6, 5, 7}}},
		"a failure":   {[]verbs.WC{followed, failed}, [][]uint64{{102}, {0, 2, 1, 3}}},
	} {
		var (
			mu owner
			qp recorder
			q  sendq.Queue
		)
		q.Init(&mu, &qp, nil, observe.New(observe.Settings{}, observe.Source{}).Open(&qp, nil, new(observe.Counters)))
		q.Start()
		for i, wc := range c.completions {
			mu.Lock()
			q.BeginCompletion(&wc)
			q.Repost(new(verbs.RecvWR))
			for j := range 2 {
				r := q.New(verbs.OpWrite, trace.Write)
				r.RemoteAddr, r.Early = uint64(2*i+j), j == 0
				q.Push(r, nil)
			}
			q.Post()
			mu.Unlock()
			q.EndCompletion(&wc)
		}
		if !slices.EqualFunc(qp.chains, c.want, slices.Equal) {
			t.Errorf("%s: posted %v, want %v", name, qp.chains, c.want)
		}
	}
}
