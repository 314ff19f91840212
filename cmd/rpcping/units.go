package main

import (
	"errors"
	"fmt"
	"math"
	"math/big"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// maxDuration keeps a deadline's arithmetic from overflowing.
const maxDuration = 100 * 365 * 24 * time.Hour

var (
	sizeForm    = regexp.MustCompile(`^(\d+\.?\d*|\.\d+) *(?:([kmgt])(?:i|b|ib)?|b|bytes?)?$`)
	secondsForm = regexp.MustCompile(`^-?(\d+\.?\d*|\.\d+)$`)
	groupedForm = regexp.MustCompile(`^\d{1,3}([,_]\d{3})+$`)
)

func parseCount(s string) (int, error) {
	if s = strings.TrimSpace(s); groupedForm.MatchString(s) {
		s = strings.NewReplacer(",", "", "_", "").Replace(s)
	}
	n, err := strconv.Atoi(s)
	if err != nil && !errors.Is(err, strconv.ErrRange) { // out of range, n is the nearest int
		return 0, errors.New("it is not a whole number")
	}
	return n, nil
}

// parseSize takes 65536, 64k, 64K, 64KiB, "64 KiB" and 1.5M. K is 1024 however it is spelled.
func parseSize(s string) (int, error) {
	if n, err := parseCount(s); err == nil {
		return n, nil
	}
	m := sizeForm.FindStringSubmatch(strings.ToLower(strings.TrimSpace(s)))
	if m == nil {
		return 0, errors.New("it is not a size, such as 4096, 64k or 1MiB")
	}
	n, _ := new(big.Rat).SetString(m[1])
	if m[2] != "" {
		n.Mul(n, big.NewRat(1024<<(10*strings.Index("kmgt", m[2])), 1))
	}
	switch {
	case !n.IsInt():
		return 0, errors.New("it is not a whole number of bytes")
	case n.Num().Cmp(big.NewInt(math.MaxInt)) > 0:
		return math.MaxInt, nil
	}
	return int(n.Num().Int64()), nil
}

// parseDuration takes Go's forms, and a bare number as seconds.
func parseDuration(s string) (time.Duration, error) {
	if s = strings.TrimSpace(s); secondsForm.MatchString(s) {
		s += "s"
	}
	d, err := time.ParseDuration(strings.NewReplacer(" ", "", "min", "m", "sec", "s").Replace(s))
	if err != nil {
		return 0, errors.New("it is not a duration, such as 0.2 (seconds), 200ms or 1m")
	}
	return d, nil
}

var sizeUnits = []string{"B", "KiB", "MiB", "GiB", "TiB"}

// exactSize prints a size in the largest unit that divides it.
func exactSize(n int) string {
	unit := 0
	for n != 0 && n%1024 == 0 && unit < len(sizeUnits)-1 {
		n /= 1024
		unit++
	}
	if unit == 0 {
		return strconv.Itoa(n)
	}
	return fmt.Sprintf("%d %s", n, sizeUnits[unit])
}

// formatBytes prints an amount to about three digits, such as "1.50 MiB".
func formatBytes(n float64) string {
	unit := 0
	for n >= 1024 && unit < len(sizeUnits)-1 {
		n /= 1024
		unit++
	}
	if unit == 0 {
		return fmt.Sprintf("%.0f B", n)
	}
	return threeDigits(n) + " " + sizeUnits[unit]
}

// formatDuration prints a time to about three digits, such as "41.7 µs".
func formatDuration(d time.Duration) string {
	switch {
	case d < time.Millisecond:
		return threeDigits(float64(d)/1e3) + " µs"
	case d < time.Second:
		return threeDigits(float64(d)/1e6) + " ms"
	}
	return threeDigits(d.Seconds()) + " s"
}

func threeDigits(x float64) string {
	switch {
	case x >= 99.95:
		return fmt.Sprintf("%.0f", x)
	case x >= 9.995:
		return fmt.Sprintf("%.1f", x)
	}
	return fmt.Sprintf("%.2f", x)
}

// plural prints a count with its noun, such as "1 call" or "2 calls".
func plural[T int | int64 | uint64](n T, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
