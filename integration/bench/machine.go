//go:build linux

package main

import (
	"fmt"
	"math"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// proc returns the first group of pattern in a file under /proc, or "?".
func proc(file, pattern string) string {
	text, _ := os.ReadFile("/proc/" + file) // Then nothing matches.
	if m := regexp.MustCompile(pattern).FindSubmatch(text); m != nil {
		return string(m[1])
	}
	return "?"
}

func describeMachine() string {
	return fmt.Sprintf("%s, %d cores, Linux %s, %s, TCP congestion control %s, `net.core.rmem_max` %s, at a load average of %s",
		proc("cpuinfo", `model name\s*: (.*)`), runtime.NumCPU(), proc("sys/kernel/osrelease", `(.+)`), runtime.Version(),
		proc("sys/net/ipv4/tcp_congestion_control", `(.+)`), proc("sys/net/core/rmem_max", `(.+)`), proc("loadavg", `(\S+)`))
}

// peakMemory returns the most that a process has had resident, in MiB, or 0.
func peakMemory(pid int) float64 {
	kilobytes, _ := strconv.ParseFloat(proc(fmt.Sprint(pid, "/status"), `VmHWM:\s*(\d+)`), 64)
	return kilobytes / kib
}

func allowedCores() (cores []int) {
	var allowed unix.CPUSet
	_ = unix.SchedGetaffinity(0, &allowed) // It fails only with over 1,024 CPUs.
	for core := 0; len(cores) < allowed.Count(); core++ {
		if allowed.IsSet(core) {
			cores = append(cores, core)
		}
	}
	return cores
}

// coresApart returns the nanoseconds that a cache line takes to go between the first
// two cores and back, or 0 if they are never both free. A virtual machine's host moves
// its cores, which can change that sixfold and a benchmark's rate twofold or more.
func coresApart() float64 {
	const trips = 200
	cores := allowedCores()
	if len(cores) < 2 {
		return 0
	}
	var ball atomic.Int64 // It is even when it is the first player's turn.
	deadline := time.Now().Add(10 * time.Millisecond)
	await := func(n int64) bool {
		for spins := 1; ball.Load() != n; spins++ {
			if spins%4096 == 0 && time.Now().After(deadline) {
				return false
			}
		}
		return true
	}
	best := time.Duration(math.MaxInt64)
	var players sync.WaitGroup
	for player := range int64(2) {
		players.Go(func() {
			defer pin(cores[player])()
			last := time.Now()
			for n := player; last.Before(deadline) && await(n); n += 2 {
				ball.Store(n + 1)
				if player == 0 && n > 0 && n%(2*trips) == 0 {
					now := time.Now()
					best, last = min(best, now.Sub(last)), now
				}
			}
		})
	}
	players.Wait()
	if best > time.Millisecond {
		return 0
	}
	return float64(best) / trips
}

// pin keeps the goroutine to one core, until unpin. If the kernel refuses, it only runs elsewhere.
func pin(core int) (unpin func()) {
	var before, one unix.CPUSet
	one.Set(core)
	runtime.LockOSThread()
	_ = unix.SchedGetaffinity(0, &before)
	_ = unix.SchedSetaffinity(0, &one)
	return func() {
		_ = unix.SchedSetaffinity(0, &before)
		runtime.UnlockOSThread()
	}
}

// coresInUse waits for skip, and then returns the CPU time that the processes and
// their children use in a window, over its length. That includes the kernel's time.
// It is 0 if one of them ended before the window did.
func coresInUse(parents []int, skip, window time.Duration) float64 {
	time.Sleep(skip)
	pids := slices.Clone(parents)
	for _, parent := range parents {
		for child := range strings.FieldsSeq(proc(fmt.Sprintf("%d/task/%[1]d/children", parent), `(.+)`)) {
			if pid, err := strconv.Atoi(child); err == nil {
				pids = append(pids, pid)
			}
		}
	}
	before, _ := cpuTime(pids)
	from := time.Now()
	time.Sleep(window)
	after, ok := cpuTime(pids)
	if !ok {
		return 0
	}
	return (after - before).Seconds() / time.Since(from).Seconds()
}

func cpuTime(pids []int) (total time.Duration, ok bool) {
	for _, pid := range pids {
		var t unix.Timespec
		if clock := int32(^pid<<3 | 2); unix.ClockGettime(clock, &t) != nil { // as clock_getcpuclockid makes it
			return 0, false
		}
		total += time.Duration(t.Nano())
	}
	return total, true
}
