package provider

import (
	"context"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// A note says why auto passed over other providers. The types here add it to the
// Info of whatever the chosen provider returns.
type note string

func (n note) addTo(info verbs.Info) verbs.Info {
	if info.Note != "" {
		n += "; "
	}
	info.Note = string(n) + info.Note
	return info
}

type notedQP struct {
	verbs.QP
	note note
}

func (q notedQP) Info() verbs.Info { return q.note.addTo(q.QP.Info()) }

type notedListener struct {
	verbs.Listener
	note note
}

func (l notedListener) Info() verbs.Info { return l.note.addTo(l.Listener.Info()) }

func (l notedListener) Accept(ctx context.Context) (verbs.ConnRequest, error) {
	r, err := l.Listener.Accept(ctx)
	if err != nil {
		return nil, err
	}
	return notedRequest{r, l.note}, nil
}

type notedRequest struct {
	verbs.ConnRequest
	note note
}

func (r notedRequest) Info() verbs.Info { return r.note.addTo(r.ConnRequest.Info()) }

func (r notedRequest) Open(cfg verbs.QPConfig) (verbs.QP, error) {
	qp, err := r.ConnRequest.Open(cfg)
	if err != nil {
		return nil, err
	}
	return notedQP{qp, r.note}, nil
}
