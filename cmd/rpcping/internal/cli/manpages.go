//go:build manpages

package cli

import (
	"context"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"
	"github.com/spf13/pflag"
)

// 'make dist' builds this command in, to write the man pages. It is left out of
// the program itself, which has no other use for a Markdown converter.
func init() {
	extraCommands = []*Command{{Name: "manpages", Role: Offline, Setup: func(*Flags) RunFunc { return writeManPages }}}
}

func writeManPages(_ context.Context, e *Env, args []string) error {
	if err := WantArgs(args, "DIR"); err != nil {
		return err
	}
	extraCommands = nil
	root := commandTree(e)
	root.DisableAutoGenTag = true
	// Cobra takes descriptions for Markdown, and makes a synopsis of Use.
	literal := strings.NewReplacer(`\`, `\\`, "*", `\*`, "_", `\_`, "<", `\<`, "[", `\[`, "`", "")
	for todo := []*cobra.Command{root}; len(todo) > 0; todo = todo[1:] {
		cmd := todo[0]
		todo = append(todo, cmd.Commands()...)
		forms := strings.ReplaceAll(cmd.Annotations["forms"], "\n  ", "\n    ")
		cmd.Long = "    " + forms + "\n\n" + literal.Replace(cmd.Long)
		cmd.Flags().VisitAll(func(f *pflag.Flag) {
			value, usage := pflag.UnquoteUsage(f)
			if f.Usage = literal.Replace(usage); !isSwitch(f) {
				if f.DefValue != "" && f.DefValue != "0" && f.DefValue != "[]" {
					f.Usage += " (default " + f.DefValue + ")"
				}
				f.DefValue = value // which cobra prints after the equals sign
				f.Value = placeholder{f.Value}
			}
		})
	}
	return doc.GenManTree(root, &doc.GenManHeader{Section: "1", Source: "xprtrdma " + e.Version(), Manual: "rpcping"}, args[0])
}

// A placeholder keeps cobra from putting quotes around the name of a string's value.
type placeholder struct{ pflag.Value }

func (placeholder) Type() string { return "" }
