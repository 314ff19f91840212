//go:build linux

package main

import (
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"strings"
	"syscall"
	"time"
)

// A usage is what a process takes.
type usage struct {
	Live       int64 // heap and stacks in use
	RSS, Peak  int64
	CPU        time.Duration
	Goroutines int
}

// measure first collects the garbage if collect is set.
func measure(collect bool) usage {
	if collect {
		runtime.GC() // a sync.Pool lets go at the second collection
		debug.FreeOSMemory()
	}
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	var r syscall.Rusage
	status, err := os.ReadFile("/proc/self/status")
	if err == nil {
		err = syscall.Getrusage(syscall.RUSAGE_SELF, &r)
	}
	field := func(name string) (bytes int64) {
		if _, rest, _ := strings.Cut(string(status), name); err == nil {
			_, err = fmt.Sscan(rest, &bytes)
		}
		return bytes << 10
	}
	u := usage{
		Live: int64(m.HeapAlloc + m.StackInuse), RSS: field("VmRSS:"), Peak: field("VmHWM:"),
		CPU: time.Duration(r.Utime.Nano() + r.Stime.Nano()), Goroutines: runtime.NumGoroutine(),
	}
	if err != nil {
		panic(err)
	}
	return u
}

func mebibytes(n int64) float64 { return float64(n) / (1 << 20) }
