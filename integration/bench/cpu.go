package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// coresInUse waits for skip, and then returns the CPU time that the processes
// use in a window, over its length. That includes the kernel's time. It is 0 if
// one of them ended before the window did.
func coresInUse(ctx context.Context, processes []int, skip, window time.Duration) float64 {
	start := time.Now()
	sleepUntil := func(d time.Duration) {
		select {
		case <-ctx.Done():
		case <-time.After(d - time.Since(start)):
		}
	}
	sleepUntil(skip)
	pids := withChildren(processes)
	before, from := cpuTimes(pids), time.Now()
	sleepUntil(skip + window)
	after, length := cpuTimes(pids), time.Since(from)
	if len(after) < len(pids) {
		return 0
	}
	var used time.Duration
	for _, pid := range pids {
		used += after[pid] - before[pid]
	}
	return used.Seconds() / length.Seconds()
}

// withChildren adds the processes that libtirpc forks, one for each connection.
func withChildren(parents []int) []int {
	pids := slices.Clone(parents)
	for _, parent := range parents {
		children, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", parent)) // none, if it has ended
		for child := range strings.FieldsSeq(string(children)) {
			if pid, err := strconv.Atoi(child); err == nil {
				pids = append(pids, pid)
			}
		}
	}
	return pids
}

func cpuTimes(pids []int) map[int]time.Duration {
	times := map[int]time.Duration{}
	for _, pid := range pids {
		var t unix.Timespec
		if clock := int32(^pid<<3 | 2); unix.ClockGettime(clock, &t) == nil { // as clock_getcpuclockid makes it
			times[pid] = time.Duration(t.Nano())
		}
	}
	return times
}

// pinned is a command prefix that keeps a program to the first core allowed.
func pinned() []string {
	var allowed unix.CPUSet
	core := 0
	if unix.SchedGetaffinity(0, &allowed) == nil {
		for !allowed.IsSet(core) {
			core++
		}
	}
	return []string{"taskset", "--cpu-list", strconv.Itoa(core)}
}
