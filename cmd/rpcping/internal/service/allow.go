package service

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"unicode"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
)

var lineEnd = regexp.MustCompile(`\r*\n|\r`)

// An AllowList has the clients that may connect: those given to Add, and those
// in File. With neither it allows loopback, and with an empty file and no others, none.
type AllowList struct {
	File string

	fixed  []netip.Prefix
	loaded atomic.Pointer[[]netip.Prefix]
}

func (l *AllowList) isDefault() bool { return l.File == "" && len(l.fixed) == 0 }

// Add takes one line of a list. It must not be called once the list is in use.
func (l *AllowList) Add(list string) error {
	prefixes, err := parseLine(list)
	if err == nil && len(prefixes) == 0 {
		err = errors.New("it names no client")
	}
	l.fixed = append(l.fixed, prefixes...)
	return err
}

// parseLine takes addresses and prefixes between commas, semicolons, quotes or
// white space. A # starts a comment.
func parseLine(line string) (prefixes []netip.Prefix, err error) {
	line, _, _ = strings.Cut(line, "#")
	between := func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune(`,;"'`, r) }
	for s := range strings.FieldsFuncSeq(line, between) {
		p, err := parsePrefix(s)
		if err != nil {
			return nil, err
		}
		prefixes = append(prefixes, p)
	}
	return prefixes, nil
}

func parsePrefix(s string) (netip.Prefix, error) {
	host, bits, isPrefix := strings.Cut(s, "/")
	addr, err := netip.ParseAddr(strings.Trim(host, "[]"))
	p := netip.PrefixFrom(addr, addr.BitLen())
	if mask, err := netip.ParseAddr(bits); err == nil && mask.Is4() { // as exports(5) allows
		if ones, size := net.IPMask(mask.AsSlice()).Size(); size > 0 {
			bits = strconv.Itoa(ones)
		}
	}
	if err == nil && isPrefix {
		p, err = netip.ParsePrefix(addr.String() + "/" + bits)
	}
	if err != nil || addr.Zone() != "" {
		return p, fmt.Errorf("%.60q is not an IP address, or a prefix such as 192.0.2.0/24", s)
	}
	if addr.Is4In6() && p.Bits() >= 96 {
		p = netip.PrefixFrom(addr.Unmap(), p.Bits()-96)
	}
	return p, nil
}

// Load reads File and returns its number of entries. After an error the list is
// as it was.
func (l *AllowList) Load() (entries int, err error) {
	text, err := cli.ReadText(l.File)
	if err != nil {
		return 0, err
	}
	var prefixes []netip.Prefix
	for i, line := range lineEnd.Split(string(text), -1) {
		more, err := parseLine(line)
		if err != nil {
			return 0, fmt.Errorf("%s, line %d: %w", l.File, i+1, err)
		}
		prefixes = append(prefixes, more...)
	}
	l.loaded.Store(&prefixes)
	return len(prefixes), nil
}

func (l *AllowList) check(client netip.Addr) error {
	client = client.Unmap().WithZone("")
	has := func(p netip.Prefix) bool { return p.Contains(client) }
	loaded := l.loaded.Load()
	switch {
	case l.isDefault() && client.IsLoopback():
		return nil
	case slices.ContainsFunc(l.fixed, has):
		return nil
	case loaded != nil && slices.ContainsFunc(*loaded, has):
		return nil
	case l.File != "":
		return fmt.Errorf("%v is not in --allow or --allow-file", client)
	}
	return fmt.Errorf("%v is not in --allow", client)
}
