package cli

import (
	"context"
	"slices"
	"strings"

	"github.com/spf13/cobra"
)

// Completion is 'rpcping completion'.
var Completion = &Command{
	Name:    "completion",
	Summary: "Print a shell's script that completes commands and flags",
	Usage:   []string{"bash", "zsh", "fish"},
	About: `
Prints a script that makes the shell complete rpcping's commands, flags and
their values. The one for bash needs the bash-completion package.`,
	Examples: []string{
		"source <(rpcping completion bash)",
		"rpcping completion fish >~/.config/fish/completions/rpcping.fish",
	},
	Role:  Offline,
	Setup: func(*Flags) RunFunc { return printCompletion },
}

func printCompletion(_ context.Context, e *Env, args []string) error {
	if err := WantArgs(args, "the shell: bash, zsh or fish"); err != nil {
		return err
	}
	root := commandTree(e)
	switch args[0] {
	case "bash":
		return root.GenBashCompletionV2(e.Stdout, true)
	case "zsh":
		return root.GenZshCompletion(e.Stdout)
	case "fish":
		return root.GenFishCompletion(e.Stdout, true)
	}
	return Usagef("completion takes bash, zsh or fish, not %q", args[0])
}

// completeOperand offers what the command's usage has: first the words in lower
// case that begin its forms, such as put and get, and then files if it takes any.
func (c *Command) completeOperand(_ *cobra.Command, before []string, _ string) ([]string, cobra.ShellCompDirective) {
	var words []string
	for _, form := range c.Usage {
		word, _, _ := strings.Cut(form, " ")
		if word >= "a" && !slices.Contains(words, word) {
			words = append(words, word)
		}
	}
	if len(before) == 0 && len(words) > 0 {
		return words, cobra.ShellCompDirectiveNoFileComp
	}
	if strings.Contains(strings.Join(c.Usage, " "), "FILE") {
		return nil, cobra.ShellCompDirectiveDefault
	}
	return nil, cobra.ShellCompDirectiveNoFileComp
}
