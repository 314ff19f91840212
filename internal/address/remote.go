package address

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

// maxAddrs bounds a list of addresses, each of which costs a connection.
const maxAddrs = 256

// A Remote is a file or directory on an NFS server, with the options that came
// with it. A zero field was not given.
type Remote struct {
	Host, Port string // Host has no brackets.
	Path       string // absolute, but not cleaned: a last slash may matter

	Version     string // "3", "4.1" or "4.2"
	Proto       string // "rdma" or "tcp"
	MountPort   uint16
	Connections int
	UID, GID    *uint32
	ReadSize    int
	WriteSize   int
	Sec         string // "sys", "none", "krb5", "krb5i" or "krb5p"
	XprtSec     string // "none", "tls" or "mtls"

	// Servers are more addresses of the server, and Sources those to dial from.
	Servers, Sources []netip.Addr
}

// ParseRemote takes either of
//
//	nfs://HOST[:PORT]/PATH[?OPTION=VALUE&...]
//	HOST[:PORT]:/PATH
//
// The second is mount(8)'s, and its path is taken as it is. The options are named
// as by mount.nfs or by libnfs, with & or commas between them. An error does not
// repeat s.
func ParseRemote(s string) (Remote, error) {
	scheme, rest, _ := strings.Cut(strings.TrimSpace(s), "://")
	if rest != "" && strings.EqualFold(scheme, "nfs") {
		return parseURL(rest)
	}
	addr, path, ok := strings.Cut(s, ":/")
	if !ok || strings.Contains(addr, "/") {
		return Remote{}, errors.New("it is not a file on a server: write HOST:/EXPORT/NAME or nfs://HOST/EXPORT/NAME")
	}
	host, port, err := splitPeer(strings.TrimSpace(addr), "")
	return Remote{Host: host, Port: port, Path: "/" + path}, err
}

// parseURL takes what follows nfs://.
func parseURL(s string) (r Remote, err error) {
	if strings.Contains(s, "#") {
		return r, errors.New("the URL has a #; in a name, write it as %23")
	}
	s, options, _ := strings.Cut(s, "?")
	addr, path, _ := strings.Cut(s, "/")
	if strings.Contains(addr, "@") {
		return r, errors.New("the URL names a user; give the options uid and gid instead")
	}
	// People also write an IPv6 address's zone after a bare %.
	if plain, err := url.PathUnescape(addr); err == nil && (!strings.HasPrefix(addr, "[") || strings.Contains(addr, "%25")) {
		addr = plain
	}
	if r.Host, r.Port, err = splitPeer(strings.TrimSuffix(addr, ":"), ""); err != nil {
		return r, err
	}
	if r.Path, err = url.PathUnescape("/" + path); err != nil {
		return r, err
	}
	return r, r.SetOptions(options)
}

// Addr returns the host:port to dial. The default port follows Proto.
func (r *Remote) Addr() string {
	if r.Proto == "tcp" {
		return net.JoinHostPort(r.Host, cmp.Or(r.Port, TCPPort))
	}
	return net.JoinHostPort(r.Host, cmp.Or(r.Port, RDMAPort))
}

// String returns the URL that ParseRemote turns into r.
func (r *Remote) String() string {
	options := url.Values{}
	for name, value := range map[string]string{
		"vers": r.Version, "proto": r.Proto, "sec": r.Sec, "xprtsec": r.XprtSec,
		"remoteports": joinAddrs(r.Servers), "localports": joinAddrs(r.Sources),
	} {
		if value != "" {
			options.Set(name, value)
		}
	}
	for name, n := range map[string]int{"mountport": int(r.MountPort), "nconnect": r.Connections, "rsize": r.ReadSize, "wsize": r.WriteSize} {
		if n != 0 {
			options.Set(name, strconv.Itoa(n))
		}
	}
	for name, id := range map[string]*uint32{"uid": r.UID, "gid": r.GID} {
		if id != nil {
			options.Set(name, strconv.FormatUint(uint64(*id), 10))
		}
	}
	host := strings.TrimSuffix(net.JoinHostPort(r.Host, r.Port), ":")
	return (&url.URL{Scheme: "nfs", Host: host, Path: r.Path, RawQuery: options.Encode()}).String()
}

// synonyms maps the other names of options to those that setOption knows.
var synonyms = map[string]string{"nfsvers": "vers", "version": "vers", "nfsport": "port"}

// shorthands are the options of mount.nfs that stand for a name and a value.
var shorthands = map[string]string{
	"tcp": "proto=tcp", "rdma": "proto=rdma", "udp": "proto=udp",
	"v3": "vers=3", "v4": "vers=4", "v4.0": "vers=4.0", "v4.1": "vers=4.1", "v4.2": "vers=4.2",
}

// needless are the options of mount.nfs that ask for what the client does anyway,
// or that only a kernel has a use for. They are in most lines that people copy.
var needless = map[string]bool{
	"defaults": true, "rw": true, "hard": true, "intr": true, "nointr": true, "cto": true, "async": true,
	"noatime": true, "nodiratime": true, "relatime": true, "nolock": true, "noacl": true, "_netdev": true, "nofail": true,
	"mountproto=tcp": true, "mountproto=tcp6": true, "mountvers=3": true,
}

// SetOptions takes the options of a URL, or those of mount(8)'s -o.
func (r *Remote) SetOptions(list string) error {
	given := map[string]string{}
	for option := range strings.FieldsFuncSeq(list, func(c rune) bool { return c == '&' || c == ',' }) {
		option, err := url.PathUnescape(strings.TrimSpace(option))
		if err != nil {
			return err
		}
		if needless[option] {
			continue
		}
		name, value, _ := strings.Cut(cmp.Or(shorthands[option], option), "=")
		name = cmp.Or(synonyms[name], name)
		if earlier, ok := given[name]; ok && earlier != value {
			return fmt.Errorf("%s is given twice, as %q and as %q", name, earlier, value)
		}
		given[name] = value
		if err := r.setOption(name, value); err != nil {
			return err
		}
	}
	if minor, ok := given["minorversion"]; ok {
		return r.setOption("vers", cmp.Or(given["vers"], "4")[:1]+"."+minor)
	}
	return nil
}

func (r *Remote) setOption(name, value string) (err error) {
	var n int
	switch name {
	case "vers":
		r.Version, err = Version(value)
	case "minorversion": // SetOptions joins it to vers.
	case "proto":
		r.Proto, err = choice(name, strings.TrimSuffix(strings.ToLower(value), "6"), "rdma", "tcp")
	case "sec":
		r.Sec, err = choice(name, value, "sys", "none", "krb5", "krb5i", "krb5p")
	case "xprtsec":
		r.XprtSec, err = choice(name, value, "none", "tls", "mtls")
	case "port":
		if n, err = number(name, value, 1<<16-1); n == 0 {
			break // To mount.nfs, 0 is the default.
		}
		if r.Port != "" && r.Port != strconv.Itoa(n) {
			return fmt.Errorf("the port is given twice, as %s and as %d", r.Port, n)
		}
		r.Port = strconv.Itoa(n)
	case "mountport":
		n, err = number(name, value, 1<<16-1)
		r.MountPort = uint16(n)
	case "nconnect":
		r.Connections, err = number(name, value, 1<<16-1)
	case "rsize":
		r.ReadSize, err = number(name, value, 1<<30)
	case "wsize":
		r.WriteSize, err = number(name, value, 1<<30)
	case "uid":
		r.UID = new(uint32)
		*r.UID, err = ID(value)
	case "gid":
		r.GID = new(uint32)
		*r.GID, err = ID(value)
	case "remoteports":
		r.Servers, err = Addrs(value)
	case "localports":
		r.Sources, err = Addrs(value)
	default:
		err = fmt.Errorf("there is no option %q, only vers, proto, port, mountport, nconnect, uid, gid, rsize, wsize, "+
			"sec, xprtsec, remoteports and localports; in a name, write ? as %%3F", name)
	}
	return err
}

// Version returns the version of NFS that s names: "3", "4.1" or "4.2", or "" for
// none. A plain 4 is 4.1.
func Version(s string) (string, error) {
	switch s {
	case "", "3", "4.1", "4.2":
		return s, nil
	case "4":
		return "4.1", nil
	}
	return "", fmt.Errorf("the version is %q; it must be 3, 4.1 or 4.2", s)
}

// ID parses the number of a user or a group. As in exports(5), -2 is 4294967294.
func ID(s string) (uint32, error) {
	n, err := strconv.ParseInt(strings.TrimSpace(s), 10, 64)
	if err != nil || n < -1<<31 || n >= 1<<32 {
		return 0, fmt.Errorf("%q is not the number of a user or a group, which is from 0 to 4294967295", s)
	}
	return uint32(n), nil
}

// Addrs parses a list of IP addresses and of ranges FIRST-LAST, with ~ or commas
// between them.
func Addrs(list string) (addrs []netip.Addr, err error) {
	for item := range strings.FieldsFuncSeq(list, func(c rune) bool { return c == '~' || c == ',' || c == ' ' }) {
		from, to, isRange := strings.Cut(item, "-")
		if _, err := netip.ParseAddr(strings.Trim(item, "[]")); err == nil || !isRange {
			from, to = item, item // A zone may have a hyphen in it.
		}
		first, firstErr := netip.ParseAddr(strings.Trim(from, "[]"))
		last, lastErr := netip.ParseAddr(strings.Trim(to, "[]"))
		if firstErr != nil || lastErr != nil || first.Is4() != last.Is4() || last.Less(first) {
			return nil, fmt.Errorf("%q is neither an IP address nor a range FIRST-LAST", item)
		}
		for a := first; a.IsValid() && !last.Less(a); a = a.Next() {
			if len(addrs) == maxAddrs {
				return nil, fmt.Errorf("%q has more than %d addresses", list, maxAddrs)
			}
			addrs = append(addrs, a)
		}
	}
	return addrs, nil
}

func joinAddrs(addrs []netip.Addr) string {
	texts := make([]string, len(addrs))
	for i, a := range addrs {
		texts[i] = a.String()
	}
	return strings.Join(texts, "~")
}

func choice(name, value string, choices ...string) (string, error) {
	if slices.Contains(choices, value) {
		return value, nil
	}
	last := len(choices) - 1
	return "", fmt.Errorf("%s is %q; it must be %s or %s", name, value, strings.Join(choices[:last], ", "), choices[last])
}

func number(name, value string, most int) (int, error) {
	n, err := strconv.Atoi(value)
	if err != nil || n < 0 || n > most {
		return 0, fmt.Errorf("%s is %q; it must be a number up to %d", name, value, most)
	}
	return n, nil
}
