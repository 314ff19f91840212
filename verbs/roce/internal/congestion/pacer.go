package congestion

import "time"

// A timer may ring a millisecond late, so packets are paced in small bursts.
const (
	// PaceAhead is how long before its turn a packet may leave.
	PaceAhead = 500 * time.Microsecond

	// paceCredit is how much unused time a sender may make up for.
	paceCredit = time.Millisecond
)

// A Pacer spaces packets in time.
type Pacer struct {
	Turn time.Duration // when the next packet is due
}

// Allowance returns how many packets may leave now, if one is due each interval.
// After a pause, that is at least burst. At 0, the sender must wait for p.Turn.
func (p *Pacer) Allowance(now, interval time.Duration, burst int) int {
	p.Turn = max(p.Turn, now-max(paceCredit, time.Duration(burst)*interval))
	if p.Turn > now {
		return 0
	}
	return 1 + int(min((now+PaceAhead-p.Turn)/interval, MaxWindow))
}

// Spend notes that packets have left.
func (p *Pacer) Spend(packets int, interval time.Duration) {
	p.Turn += time.Duration(packets) * interval
}

// A ResponseRate limits the responses to another implementation's Reads. This
// package asks for no more at once than its window allows, but others ask for
// megabytes. Nothing acknowledges a response, so there is no window and no
// round trip. The only news of the path is a repeated Read, or a CNP.
//
// As in DCQCN, the rate drops on such news, returns quickly to a target below
// the rate that caused it, and then rises slowly.
type ResponseRate struct {
	rate, target float64 // packets a millisecond
	slowed       time.Duration
	pacer        Pacer
}

const (
	firstResponseRate = 64
	minResponseRate   = 1 // a busy peer repeats Reads too, however slow the responses are
	maxResponseRate   = 4096

	// What the rate gains for each packet sent, below the target and above it.
	rateGainFast, rateGainSlow = 1.0 / 64, 1.0 / 256

	// For how long further news is taken to be about the same congestion. One
	// loss makes the peer repeat all the Reads that it has in flight.
	repeatQuiet, notifyQuiet = 10 * time.Millisecond, time.Millisecond
)

// NewResponseRate returns the first rate for a peer whose socket holds room packets.
func NewResponseRate(room int) ResponseRate {
	return ResponseRate{rate: float64(max(min(room, firstResponseRate), 1)), target: maxResponseRate}
}

func (r *ResponseRate) interval() time.Duration {
	return time.Duration(float64(time.Millisecond) / r.rate)
}

// Allowance is as in Pacer. It gives no credit for a pause, which would double
// the first burst.
func (r *ResponseRate) Allowance(now time.Duration) int {
	return min(r.pacer.Allowance(now, r.interval(), 0), int(r.rate)+1)
}

// Turn returns when the next packet is due.
func (r *ResponseRate) Turn() time.Duration { return r.pacer.Turn }

// Sent notes that packets have left.
func (r *ResponseRate) Sent(packets int) {
	r.pacer.Spend(packets, r.interval())
	gain := rateGainSlow
	if r.rate < r.target {
		gain = rateGainFast
	}
	r.rate = min(r.rate+float64(packets)*gain, maxResponseRate)
}

// Repeated notes that the peer has asked for a response again.
func (r *ResponseRate) Repeated(now time.Duration) { r.slow(now, repeatQuiet) }

// Notified notes that the peer has sent a CNP.
func (r *ResponseRate) Notified(now time.Duration) { r.slow(now, notifyQuiet) }

// slow halves the rate, unless it has done so within quiet.
func (r *ResponseRate) slow(now, quiet time.Duration) {
	if now-r.slowed >= quiet {
		r.target, r.slowed = r.rate*3/4, now
		r.rate = max(r.rate/2, minResponseRate)
	}
}
