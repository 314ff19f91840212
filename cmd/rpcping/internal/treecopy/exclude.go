package treecopy

import (
	"errors"
	"path"
	"slices"
	"strings"
)

// Patterns name the entries to leave out, with all that is in them.
type Patterns []pattern

type pattern struct {
	parts    []string
	anchored bool // It starts at the top of the source.
	onlyDirs bool
}

// Add takes a pattern in the form of [path.Match], which the end of a path must match.
// After a leading / or ./ the whole path below the source must. With a trailing /
// it matches only directories.
func (ps *Patterns) Add(text string) error {
	var p pattern
	text, p.onlyDirs = strings.CutSuffix(text, "/")
	if strings.HasPrefix(text, "./") {
		text = text[1:]
	}
	text, p.anchored = strings.CutPrefix(text, "/")
	if !p.anchored {
		text = strings.TrimPrefix(text, "**/")
	}
	p.parts = strings.Split(strings.ReplaceAll(text, "[!", "[^"), "/")
	for _, part := range p.parts {
		if _, err := path.Match(part, ""); err != nil || part == "" || part == "**" {
			return errors.New("it is not a pattern such as *.tmp, cache/ or /logs/*.gz")
		}
	}
	*ps = append(*ps, p)
	return nil
}

// match takes the parts of a path, of which the first is the source's own name.
func (ps Patterns) match(parts []string, isDir bool) bool {
	return slices.ContainsFunc(ps, func(p pattern) bool {
		skip := len(parts) - len(p.parts)
		switch {
		case skip < 0:
			return false
		case p.anchored && skip != 1:
			return false
		case p.onlyDirs && !isDir:
			return false
		}
		return slices.EqualFunc(p.parts, parts[skip:], func(pattern, name string) bool {
			ok, _ := path.Match(pattern, name) // Add has checked it.
			return ok
		})
	})
}
