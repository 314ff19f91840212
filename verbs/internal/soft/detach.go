package soft

import (
	"bytes"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// maxLockedCopy is the most bytes that a detach copies with Mu held.
const maxLockedCopy = 16 << 10

// A detachQueue has the detaches that are not yet complete. A large buffer that
// the peer may read is copied by a goroutine of the queue's, with Mu dropped, so
// that neither the poster nor the other traffic waits for it. Detaches that come
// meanwhile wait behind it, since the last of a chain vouches for the others.
type detachQueue struct {
	pending []detachment
	copying *MR // whose buffer is being read with Mu dropped
}

type detachment struct {
	mr   *MR
	cid  verbs.CID
	done func(*verbs.WC)
}

// startDetach carries out a LOCAL_INV with verbs.Detach, ahead of the send queue.
func (q *QP) startDetach(wr *verbs.SendWR) {
	mr, d := wr.MR.(*MR), &q.detaches
	if len(d.pending) == 0 && !mr.slowToDetach() {
		mr.detach()
		q.complete(wr.Done, wr.CID).wc.Op = verbs.OpLocalInv
		return
	}
	d.pending = append(d.pending, detachment{mr, wr.CID, wr.Done})
	if len(d.pending) == 1 {
		go q.runDetaches()
	}
}

// slowToDetach reports whether the buffer is worth copying with Mu dropped. That
// is safe only if the peer cannot change it meanwhile.
func (mr *MR) slowToDetach() bool {
	return mr.state == mrValid && mr.access&(verbs.RemoteWrite|verbs.RemoteAtomic) == 0 && len(mr.buf) > maxLockedCopy
}

func (q *QP) runDetaches() {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	d := &q.detaches
	for len(d.pending) > 0 {
		next := d.pending[0]
		switch {
		case q.err != nil:
		case next.mr.slowToDetach():
			q.detachUnlocked(next.mr)
		default:
			next.mr.detach()
		}
		d.pending = d.pending[1:]
		wc := &q.complete(next.done, next.cid).wc
		wc.Op = verbs.OpLocalInv
		if q.err != nil {
			wc.Status = verbs.StatusFlushed
		}
		q.idle.Broadcast()
	}
	d.pending = nil
}

// detachUnlocked is detach, but drops Mu for the copy.
func (q *QP) detachUnlocked(mr *MR) {
	buf, key := mr.buf, mr.key
	q.detaches.copying = mr
	q.Mu.Unlock()
	private := bytes.Clone(buf)
	q.Mu.Lock()
	q.detaches.copying = nil
	if mr.state == mrValid && mr.key == key { // The peer may have invalidated it meanwhile.
		mr.invalidate()
		mr.state, mr.buf = mrDetached, private
	}
}

// detach parts a valid key from its buffer. The key goes on answering: from a
// copy if the peer may read it, and otherwise by discarding what is written.
func (mr *MR) detach() {
	if mr.state != mrValid {
		return
	}
	var private []byte
	if mr.access&(verbs.RemoteRead|verbs.RemoteAtomic) != 0 {
		private = bytes.Clone(mr.buf)
	}
	mr.invalidate()
	mr.state, mr.buf = mrDetached, private
}
