package sendq

import (
	"github.com/xprtrdma/xprtrdma/frwr"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
)

// A chain describes the next chain that package frwr builds, whose requests say
// neither which call they are for nor which keys they have.
type chain struct {
	record  *observe.Record
	regions []verbs.Region
	last    trace.Kind
	send    *Request
}

// For says that the next PostSend is for a call with that record and those keys.
// send is the Send that will end a chain of REG_MRs, and nil for one of LOCAL_INVs.
// last is how the request for the last key is traced.
func (q *Queue) For(record *observe.Record, keys *frwr.Set, last trace.Kind, send *Request) {
	c := &q.chain
	c.record, c.regions, c.last, c.send = record, c.regions[:0], last, send
	for region := range keys.Regions() {
		c.regions = append(c.regions, region)
	}
}

// PostSend implements [frwr.Poster], for the chain that For has described. It never
// fails, since a failure ends the connection. A request's Done is called only if it
// succeeds, and with the owner's lock held.
func (q *Queue) PostSend(wr *verbs.SendWR) (*verbs.SendWR, error) {
	c, kind := &q.chain, trace.FastReg
	if c.send == nil {
		kind = trace.LocalInv
	}
	for i, region := range c.regions {
		if i == len(c.regions)-1 {
			kind = c.last
		}
		r := q.New(wr.Op, kind)
		r.MR, r.CID, r.Flags, r.succeeded = wr.MR, wr.CID, wr.Flags, wr.Done
		r.Trace.RKey, r.Trace.Bytes = region.Key, uint32(region.Len)
		q.Push(r, c.record)
		wr = wr.Next
	}
	if c.send != nil {
		q.Push(c.send, c.record)
	}
	q.Post()
	return nil, nil
}
