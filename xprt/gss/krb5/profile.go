package krb5

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/oiweiwei/gokrb5.fork/v9/iana/etypeID"
)

// A profile is the contents of krb5.conf: the values of each path of names, such as
// realms, EXAMPLE.COM, kdc, in the order of the files.
//
// The Kerberos library's own reader cannot take the files that distributions ship. It
// lacks includedir and default_ccache_name, and fails on nested groups and on
// dns_canonicalize_hostname = fallback.
type profile map[string][]string

func profileKey(path ...string) string { return strings.Join(path, "\n") }

// loadProfile reads a list of files. With none it reads the usual ones, if they exist.
func loadProfile(list string) (profile, error) {
	p := profile{}
	for _, file := range filepath.SplitList(cmp.Or(list, os.Getenv("KRB5_CONFIG"), "/etc/krb5.conf")) {
		text, err := os.ReadFile(file)
		if errors.Is(err, fs.ErrNotExist) && list == "" {
			continue
		}
		if err == nil {
			err = p.parse(file, string(text), []string{file}, p.include)
		}
		if err != nil {
			return nil, err
		}
	}
	return p, nil
}

// includable matches the names of the files that includedir takes.
var includable = regexp.MustCompile(`^([\w-]+|[^.].*\.conf)$`)

// include reads what an include or an includedir line names. within lists the files that
// are being read.
func (p profile) include(directive, path string, within []string) error {
	if directive == "includedir" {
		entries, err := os.ReadDir(path)
		for _, entry := range entries {
			if err == nil && !entry.IsDir() && includable.MatchString(entry.Name()) {
				err = p.include("include", filepath.Join(path, entry.Name()), within)
			}
		}
		return err
	}
	if slices.Contains(within, path) {
		return fmt.Errorf("%s includes itself", path)
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return p.parse(path, string(text), append(slices.Clip(within), path), p.include)
}

func (p profile) parse(file, text string, within []string, include func(directive, path string, within []string) error) error {
	const maxDepth = 16
	var path []string // the section, and the groups that are open in it
	for i, line := range strings.Split(strings.TrimPrefix(text, "\ufeff"), "\n") {
		line = strings.TrimSpace(line)
		name, value, isRelation := strings.Cut(line, "=")
		name, value = strings.TrimSuffix(strings.TrimSpace(name), "*"), strings.TrimSpace(value)
		words := strings.Fields(line)
		var err error
		switch {
		case line == "", line[0] == '#', line[0] == ';':
		case line == "{": // Its name was on the line before.
		case words[0] == "include", words[0] == "includedir":
			err = include(words[0], strings.TrimSpace(line[len(words[0]):]), within)
		case line[0] == '[':
			section, _, _ := strings.Cut(line[1:], "]")
			path = []string{section}
		case path == nil: // All before the first section is a comment.
		case line[0] == '}' && len(path) > 1:
			path = path[:len(path)-1]
		case !isRelation, len(path) > maxDepth:
			err = errors.New("this is no [section], name = value, or brace of a group")
		case value == "", value[0] == '{':
			path = append(path, name)
		default:
			key := profileKey(append(path, name)...)
			p[key] = append(p[key], strings.Trim(value, `"`))
		}
		if err != nil {
			return fmt.Errorf("%s, line %d: %w", file, i+1, err)
		}
	}
	return nil
}

// first returns the value at a path that counts, or "".
func (p profile) first(path ...string) string { return cmp.Or(p[profileKey(path...)]...) }

func (p profile) setting(name string) string { return p.first("libdefaults", name) }

// allows reports whether a setting that is on by default has not been turned off.
func (p profile) allows(name string) bool {
	return !slices.Contains([]string{"n", "no", "false", "nil", "0", "off"}, strings.ToLower(firstWord(p.setting(name))))
}

// firstWord cuts off the comment that people put after a value.
func firstWord(value string) string {
	if end := strings.IndexAny(value, " \t"); end >= 0 {
		return value[:end]
	}
	return value
}

func (p profile) clockSkew() time.Duration {
	value := firstWord(p.setting("clockskew"))
	if _, err := strconv.Atoi(value); err == nil {
		value += "s"
	}
	if skew, err := time.ParseDuration(value); err == nil {
		return skew
	}
	return 5 * time.Minute
}

// realmOf returns the realm that [domain_realm] gives a host, or "".
func (p profile) realmOf(host string) string {
	for host != "" {
		_, domain, _ := strings.Cut(host, ".")
		if realm := cmp.Or(p.first("domain_realm", host), p.first("domain_realm", "."+domain)); realm != "" {
			return firstWord(realm)
		}
		host = domain
	}
	return ""
}

// permitted returns the AES enctypes that permitted_enctypes allows, in its order.
func (p profile) permitted() (ids []int32) {
	list := cmp.Or(strings.ToLower(p.setting("permitted_enctypes")), "default")
	for name := range strings.FieldsSeq(strings.ReplaceAll(list, ",", " ")) {
		remove, name := name[0] == '-', strings.TrimLeft(name, "+-")
		for _, e := range enctypes {
			switch {
			case name != "default" && name != "aes" && etypeID.ETypesByName[name] != e.id:
			case remove:
				ids = slices.DeleteFunc(ids, func(id int32) bool { return id == e.id })
			case !slices.Contains(ids, e.id):
				ids = append(ids, e.id)
			}
		}
	}
	return ids
}

// expand replaces the parameters in the name of a cache or a keytab.
func expand(name string) string {
	uid := strconv.Itoa(os.Getuid())
	return strings.NewReplacer("%{uid}", uid, "%{USERID}", uid, "%{euid}", strconv.Itoa(os.Geteuid()), "%{TEMP}", os.TempDir()).Replace(name)
}
