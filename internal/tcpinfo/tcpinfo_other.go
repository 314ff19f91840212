//go:build !linux

package tcpinfo

func read(uintptr) (Counters, bool) { return Counters{}, false }
