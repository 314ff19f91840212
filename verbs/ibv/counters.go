//go:build ibv && cgo && linux

package ibv

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// counterLifetime is how long a reading stands, since each file may cost a command to
// the card's firmware.
const counterLifetime = time.Second

// The files of a port's directory in sysfs that count trouble. Each driver has some.
var (
	errorFiles = []string{
		// InfiniBand's own, which most cards have.
		"counters/symbol_error", "counters/port_rcv_errors", "counters/port_xmit_discards", "counters/link_downed",
		// mlx5
		"hw_counters/packet_seq_err", "hw_counters/out_of_sequence", "hw_counters/local_ack_timeout_err", "hw_counters/out_of_buffer",
		// bnxt_re
		"hw_counters/to_retransmits", "hw_counters/seq_err_naks_rcvd", "hw_counters/oos_drop_count",
		// irdma
		"hw_counters/RetransSegs",
		// rxe
		"hw_counters/completer_retry_err", "hw_counters/out_of_seq_request", "hw_counters/rcvd_seq_err",
	}
	congestionFiles = []string{
		// mlx5, and bnxt_re in later kernels
		"hw_counters/np_cnp_sent", "hw_counters/rp_cnp_handled", "hw_counters/np_ecn_marked_roce_packets",
		// irdma
		"hw_counters/cnpSent", "hw_counters/cnpHandled", "hw_counters/RxECNMrkd",
	}
)

// A tally is what a port has counted since this process began to watch it.
type tally struct{ errors, congestion uint64 }

// A port reads the counters of one of a device's ports.
type port struct {
	dir    string
	latest atomic.Pointer[tally]

	mu     sync.Mutex // held while the files are read
	read   time.Time
	values map[string]uint64 // by file
}

func newPort(dir string) *port {
	p := &port{dir: dir, values: make(map[string]uint64)}
	p.latest.Store(new(tally))
	return p
}

// count returns a tally that is at most about counterLifetime old. It does not wait
// for another goroutine's reading.
func (p *port) count() tally {
	if p.mu.TryLock() {
		defer p.mu.Unlock()
		if time.Since(p.read) >= counterLifetime {
			t := p.latest.Load()
			p.latest.Store(&tally{t.errors + p.growth(errorFiles), t.congestion + p.growth(congestionFiles)})
			p.read = time.Now()
		}
	}
	return *p.latest.Load()
}

// growth returns by how much the counters have grown since they were last read. One
// that has fallen was reset, and has counted from 0.
func (p *port) growth(files []string) (sum uint64) {
	for _, file := range files {
		text, _ := os.ReadFile(filepath.Join(p.dir, file))
		now, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
		if err != nil {
			continue
		}
		switch before, known := p.values[file]; {
		case !known:
		case now < before:
			sum += now
		default:
			sum += now - before
		}
		p.values[file] = now
	}
	return sum
}
