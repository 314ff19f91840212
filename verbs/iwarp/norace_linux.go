//go:build !race

package iwarp

func orderIO() {}
