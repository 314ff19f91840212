package trace

import (
	"cmp"
	"slices"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/flight"
)

// RecorderConfig holds a recorder's settings. A field that is not positive
// means its default.
type RecorderConfig struct {
	// Slow is the duration from which a call stands out. The default is 1 s.
	Slow time.Duration

	// Size is the recorder's memory in bytes, at least 512 KiB. The default is
	// 4 MiB, which holds about 24,000 small calls, or 14,000 with a chunk. A call
	// that stands out takes about 150 bytes more, and holds on to its error.
	Size int
}

// A Recorder is a flight recorder. It notes every call and every completion in
// fixed memory, over the oldest, and allocates nothing for an ordinary call. A
// call in flight holds its own completions, so it loses none however long it takes.
//
// A client or server that has one also traces the calls that stand out, though
// sampling passed them over, and logs those that hang. A Recorder may be shared
// by any number of them. It is safe for concurrent use, has no goroutine and
// needs no closing. Make one with [NewRecorder].
//
// A recorder does not change which requests are signalled: see [Completion.Silent].
// Steps that follow one another at once, and up to eight completions of a batch,
// share a reading of the clock. So the times of a call that was not sampled can
// be a few microseconds early, or as much as a callback of Start takes.
type Recorder ring

type ring = flight.Ring[Record, Completion]

// NewRecorder returns an empty recorder. cfg may be nil.
func NewRecorder(cfg *RecorderConfig) *Recorder {
	if cfg == nil {
		cfg = new(RecorderConfig)
	}
	size := max(cmp.Or(max(cfg.Size, 0), 4<<20), 512<<10)
	return (*Recorder)(flight.NewRing[Record, Completion](size, cmp.Or(max(cfg.Slow, 0), time.Second)))
}

// Slow returns the duration from which a call stands out.
func (r *Recorder) Slow() time.Duration { return (*ring)(r).Slow() }

// InFlight returns the calls that have not ended, the oldest first, each with
// its work requests so far.
func (r *Recorder) InFlight() []Record {
	return slices.DeleteFunc(sorted((*ring)(r).Pending()), func(record Record) bool { return record.Call.End != 0 })
}

// Snapshot returns a copy of the recorder's contents and of the calls in
// flight, in the order in which they began. Recording carries on meanwhile, so
// a call that ends during the snapshot may be missing from it.
func (r *Recorder) Snapshot() []Record {
	records := (*ring)(r).Records(func(flight.Source[Record, Completion]) bool { return true })
	return sorted(append(records, (*ring)(r).Pending()...))
}

func sorted(records []Record) []Record {
	start := func(r Record) int64 {
		if r.Call != nil {
			return int64(r.Call.Start)
		}
		return (*flightRequest)(&r.Completions[0]).Last()
	}
	slices.SortStableFunc(records, func(a, b Record) int { return cmp.Compare(start(a), start(b)) })
	return records
}
