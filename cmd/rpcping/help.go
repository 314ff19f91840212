package main

import (
	"flag"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"
)

// helpOrder lists the commands as a new user meets them.
var helpOrder = []string{"demo", "doctor", "nfs", "serve", "bench", "trace", "bridge", "rping"}

const helpWidth = 80

func (c *command) printHelp(t *terminal, fs *flagSet) {
	heading := func(s string) { t.printf("\n%s\n", t.paint(bold, s+":")) }

	t.printf("%s\n", t.paint(bold, "Usage:"))
	for _, form := range c.usage {
		t.printf("  %s\n", strings.TrimSpace(c.path()+" "+form))
	}
	if c.name == defaultCommand {
		t.printf("  rpcping COMMAND [ARGUMENTS]\n")
	}
	for paragraph := range strings.SplitSeq(strings.TrimSpace(c.about), "\n\n") {
		if t.printf("\n"); strings.HasPrefix(paragraph, " ") || strings.Contains(paragraph, "\n ") { // a table
			t.printf("%s\n", paragraph)
		} else {
			printWrapped(t, "", 0, helpWidth, paragraph)
		}
	}
	if c.name == defaultCommand {
		heading("Commands")
		for _, name := range commandNames() {
			printEntry(t, name, 8, commands[name].summary)
		}
	}
	if len(c.examples) > 0 {
		heading("Examples")
		for _, line := range c.examples {
			t.printf("  %s\n", line)
		}
	}
	for _, group := range []struct {
		title  string
		common bool
	}{{"Flags", false}, {"Common flags", true}} {
		first := true
		fs.VisitAll(func(f *flag.Flag) {
			if fs.common[f.Name] != group.common {
				return
			}
			if first {
				heading(group.title)
				first = false
			}
			form, text := describeFlag(f)
			printEntry(t, form, 20, text)
		})
	}
	if c.name == defaultCommand {
		t.printf("\n'rpcping COMMAND --help' describes a command, and --version gives the version.\n" +
			"The exit status is 0 if every call succeeded, 1 if not, and 2 for bad usage.\n")
	}
}

// commandNames lists the commands other than the default one.
func commandNames() []string {
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(commands)), func(s string) bool { return s == defaultCommand })
	slices.SortStableFunc(names, func(a, b string) int {
		return slices.Index(helpOrder, a) - slices.Index(helpOrder, b)
	})
	return names
}

func describeFlag(f *flag.Flag) (form, text string) {
	value, text := flag.UnquoteUsage(f)
	form = dashed(f.Name)
	if !isSwitch(f) {
		form += " " + value
	}
	if !slices.Contains([]string{"", "0", "0s", "false"}, f.DefValue) && !strings.Contains(text, "default") {
		text += fmt.Sprintf(" (default %s)", f.DefValue)
	}
	return form, text
}

// printEntry prints a term and, in a column beside it, its wrapped text.
func printEntry(t *terminal, term string, width int, text string) {
	if len(term) > width {
		t.printf("  %s\n", term)
		term = ""
	}
	printWrapped(t, fmt.Sprintf("  %-*s ", width, term), width+3, helpWidth, text)
}

// printWrapped prints head, which fills indent columns, and then text in the
// columns from there up to width.
func printWrapped(t *terminal, head string, indent, width int, text string) {
	line := ""
	for word := range strings.FieldsSeq(text) {
		if line != "" && indent+utf8.RuneCountInString(line+word) > width {
			t.printf("%s%s\n", head, line[:len(line)-1])
			head, line = strings.Repeat(" ", indent), ""
		}
		line += word + " "
	}
	t.printf("%s%s\n", head, strings.TrimSuffix(line, " "))
}

// suggest returns "; did you mean X?" for the name that word is a slip of, or "".
func suggest(word string, names []string) string {
	best, least := "", min(3, len(word)/2+1)
	for _, name := range names {
		if d := editDistance(strings.ToLower(word), name); d < least {
			best, least = name, d
		}
	}
	if best == "" {
		return ""
	}
	return "; did you mean " + best + "?"
}

func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
