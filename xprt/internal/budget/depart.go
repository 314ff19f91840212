package budget

import (
	"slices"
)

// A call may outlive its connection on purpose: a reply cache lets it finish,
// so that the client finds its reply after reconnecting. Such calls still hold
// their memory. This file keeps them from holding it against other clients.

// Depart says that the account's client has gone. While claims wait, all the
// departed accounts together may keep only one connection's share. Past that,
// reclaim is called for the oldest, and should make its calls end. It is called
// at most once, under the budget's lock.
func (a *Account) Depart(reclaim func()) {
	b := a.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	if a.held == 0 && len(a.waiting) == 0 {
		return
	}
	a.reclaim = reclaim
	b.departed = append(b.departed, a)
	b.lingering += a.held
	b.grant()
}

func (b *Budget) reclaimExcess() {
	for b.lingering > b.share() {
		a := b.departed[0]
		b.departed = slices.Delete(b.departed, 0, 1)
		b.lingering -= a.held
		a.reclaim()
		a.reclaim = nil
	}
}
