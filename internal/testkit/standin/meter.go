//go:build ibv && cgo && linux

package standin

/*
#cgo LDFLAGS: -ldl
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include "testdata/meter.h"

static struct standin_meter *meter(void) { return dlsym(RTLD_DEFAULT, "standin_meter"); }
static void count(struct standin_counts *out) { meter()->count(out); }
static void charge(struct standin_costs *costs) { meter()->charge(costs); }
static void set_fault(const char *name) { meter()->set_fault(name); }
*/
import "C"

import (
	"testing"
	"time"
	"unsafe"
)

// Counts are what the card has seen, of both ends of every connection.
type Counts struct {
	Doorbells, Requests, Binds, LocalInvs, RecvPosts int64
	Polls, EmptyPolls, Completions, Interrupts       int64
	Regs, RelaxedRegs, RegBytes, Deregs              int64

	// These say what exists now. MRBytes and QueueBytes count against the memlock
	// limit, and PeakBytes is their highest sum since the last call of Charge.
	PDs, CQs, QPs, MRs, Windows    int64
	MRBytes, QueueBytes, PeakBytes int64
}

// Count returns the counts. The process must run on a stand-in.
func Count() Counts {
	var c C.struct_standin_counts
	C.count(&c)
	return Counts{
		Doorbells: int64(c.doorbells), Requests: int64(c.requests), Binds: int64(c.binds), LocalInvs: int64(c.local_invs),
		RecvPosts: int64(c.recv_posts), Polls: int64(c.polls), EmptyPolls: int64(c.empty_polls),
		Completions: int64(c.completions), Interrupts: int64(c.interrupts),
		Regs: int64(c.regs), RelaxedRegs: int64(c.relaxed_regs), RegBytes: int64(c.reg_bytes), Deregs: int64(c.deregs),
		PDs: int64(c.pds), CQs: int64(c.cqs), QPs: int64(c.qps), MRs: int64(c.mrs), Windows: int64(c.mws),
		MRBytes: int64(c.mr_bytes), QueueBytes: int64(c.queue_bytes), PeakBytes: int64(c.peak_bytes),
	}
}

// Costs are what the card and the kernel ask of their user. The zero value asks nothing.
type Costs struct {
	// A registration spins for Reg, and for RegPicosPerByte more for each byte.
	Reg             time.Duration
	RegPicosPerByte int

	// A registration and a deregistration each sleep for Wait, as a driver does
	// while it waits for its card.
	Wait time.Duration

	// Memlock, unless zero, is the most bytes that may be pinned.
	Memlock int

	// File stands for a shared mapping of a file on disk, which Linux pins only for reading.
	File []byte

	// HeadersOnly moves just the first 512 bytes of a buffer, since a real card's
	// copying costs its host nothing.
	HeadersOnly bool
}

// Charge applies costs until the test ends or Charge is called again.
func Charge(t testing.TB, costs Costs) {
	C.charge(&C.struct_standin_costs{
		reg_ns: C.int64_t(costs.Reg), reg_ps: C.int64_t(costs.RegPicosPerByte), wait_ns: C.int64_t(costs.Wait),
		memlock: C.int64_t(costs.Memlock), headers_only: C.bool(costs.HeadersOnly),
		file_addr: C.uint64_t(uintptr(unsafe.Pointer(unsafe.SliceData(costs.File)))), file_length: C.uint64_t(len(costs.File)),
	})
	t.Cleanup(func() { C.charge(new(C.struct_standin_costs)) })
}

// SetFault makes the stand-in misbehave until the test ends or SetFault is called
// again. A fault is the name of a verb, which then fails, or one of those that
// testdata/standin.h lists.
func SetFault(t testing.TB, fault string) {
	setFault(fault)
	t.Cleanup(func() { setFault("") })
}

func setFault(fault string) {
	name := C.CString(fault)
	defer C.free(unsafe.Pointer(name))
	C.set_fault(name)
}
