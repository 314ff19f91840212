package chunks

import (
	"errors"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// memlockTurn is held by the one call that may wait for room under the process's memlock
// limit. Were there several, each might hold a chunk whose room another's second one needs.
var memlockTurn = make(chan struct{}, 1)

// turnPatience is how long a call waits for memlockTurn before it looks for a cancel.
const turnPatience = 100 * time.Millisecond

// ErrNoTurn says that InTurn has not tried, and may be called again.
var ErrNoTurn = errors.New("other calls are waiting for locked memory")

// InTurn runs marshal, which calls [Marshal] and may wait for room to lock memory. If there was
// none, it leaves nothing mapped. If such memory is known to be short, as it is when the call
// tries again, InTurn first waits until no other call is waiting for some.
func (o *Offer) InTurn(again bool, marshal func() error) error {
	if again || len(memlockTurn) > 0 {
		select {
		case memlockTurn <- struct{}{}:
			defer func() { <-memlockTurn }()
		case <-time.After(turnPatience):
			return ErrNoTurn
		}
	}
	err := marshal()
	if errors.Is(err, verbs.ErrWouldBlock) {
		o.Withdraw()
	}
	return err
}
