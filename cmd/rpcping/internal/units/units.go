// Package units reads and prints counts, sizes and times as people write them.
package units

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

// MaxDuration keeps a deadline's arithmetic from overflowing.
const MaxDuration = 100 * 365 * 24 * time.Hour

var (
	sizeForm    = regexp.MustCompile(`^(\d+\.?\d*|\.\d+) *(?:([kmgt])(?:i|b|ib)?|b|bytes?)?$`)
	secondsForm = regexp.MustCompile(`^-?(\d+\.?\d*|\.\d+)$`)
	groupedForm = regexp.MustCompile(`^\d{1,3}([,_]\d{3})+$`)
)

// ParseCount takes 1000, 1,000 and 1_000.
func ParseCount(s string) (int, error) {
	if s = strings.TrimSpace(s); groupedForm.MatchString(s) {
		s = strings.NewReplacer(",", "", "_", "").Replace(s)
	}
	n, err := strconv.Atoi(s)
	if err != nil && !errors.Is(err, strconv.ErrRange) { // out of range, n is the nearest int
		return 0, errors.New("it is not a whole number")
	}
	return n, nil
}

// ParseWord takes a number of 32 bits, in decimal or after 0x.
func ParseWord(s string) (n uint32, ok bool) {
	digits, base := s, 10
	if hex, isHex := strings.CutPrefix(strings.ToLower(s), "0x"); isHex {
		digits, base = hex, 16
	}
	wide, err := strconv.ParseUint(digits, base, 32)
	return uint32(wide), err == nil
}

// ParseSize takes 65536, 64k, 64K, 64KiB, "64 KiB" and 1.5M. K is 1024 however it is spelled.
func ParseSize(s string) (int, error) {
	if n, err := ParseCount(s); err == nil {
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

// ParseDuration takes Go's forms, and a bare number as seconds.
func ParseDuration(s string) (time.Duration, error) {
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

// ExactSize prints a size in the largest unit that divides it.
func ExactSize(n int) string {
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

// Bytes prints an amount to about three digits, such as "1.50 MiB".
func Bytes(n float64) string {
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

// Duration prints a time to about three digits, such as "41.7 µs".
func Duration(d time.Duration) string {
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

// Plural prints a count with its noun, such as "1 call" or "2 calls".
func Plural[T int | int64 | uint64](n T, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// Millis returns d in milliseconds.
func Millis(d time.Duration) float64 { return Micros(d) / 1000 }

// Ratio is 0 where it would be a NaN or an infinity, which JSON lacks.
func Ratio(n uint64, per float64) float64 {
	if per <= 0 {
		return 0
	}
	return float64(n) / per
}

// Micros returns d in microseconds.
func Micros(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
