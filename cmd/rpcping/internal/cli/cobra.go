package cli

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/terminal"
)

const helpWidth = 80

// extraCommands are those that a build tag adds.
var extraCommands []*Command

func init() {
	cobra.EnableCommandSorting = false
	cobra.MousetrapHelpText = ""
}

// commandTree gives the program's commands to cobra. The root is the default
// command, which can also be named.
func commandTree(e *Env) *cobra.Command {
	root := e.program.Default.cobra(e, "rpcping")
	root.Use = "rpcping"
	root.SilenceErrors, root.SilenceUsage = true, true // Run reports errors.
	root.CompletionOptions.DisableDefaultCmd = true
	root.SetOut(e.Stdout)
	root.SetErr(e.Stderr)
	root.SetFlagErrorFunc(flagError)
	root.SetVersionTemplate("rpcping {{.Version}}\n")
	root.SetHelpTemplate(helpTemplate(e.Stdout))
	for _, c := range slices.Concat(e.program.Commands, extraCommands) {
		root.AddCommand(c.cobra(e, "rpcping "+c.Name))
	}
	named := e.program.Default.cobra(e, "rpcping")
	named.Hidden = true
	named.SetHelpFunc(func(_ *cobra.Command, args []string) { root.HelpFunc()(root, args) })
	root.AddCommand(named, &cobra.Command{Use: "version", Hidden: true, Run: func(*cobra.Command, []string) {
		e.Stdout.Printf("rpcping %s\n", root.Version)
	}})
	return root
}

// cobra takes what a user types to run the command.
func (c *Command) cobra(e *Env, path string) *cobra.Command {
	fs, run := c.flags(e)
	var forms []string
	for _, form := range c.Usage {
		forms = append(forms, strings.TrimSpace(path+" "+form))
	}
	cmd := &cobra.Command{
		Use:               c.Name,
		Short:             c.Summary,
		Long:              strings.Trim(c.About, "\n"),
		Example:           "  " + strings.Join(c.Examples, "\n  "),
		Version:           fmt.Sprintf("%s (xprtrdma, %s, %s/%s)", e.Version(), runtime.Version(), runtime.GOOS, runtime.GOARCH),
		Args:              cobra.ArbitraryArgs,
		ValidArgsFunction: c.completeOperand,
		Annotations: map[string]string{
			"forms":  strings.Join(forms, "\n  "),
			"flags":  fs.describe(false),
			"common": fs.describe(true),
		},
		RunE: func(cmd *cobra.Command, operands []string) error {
			if err := fs.checkValues(); err != nil {
				return err
			}
			for _, f := range fs.after {
				f()
			}
			return c.execute(cmd.Context(), e, fs, run, operands)
		},
	}
	cmd.Flags().AddFlagSet(fs.FlagSet)
	cmd.Flags().BoolP("help", "h", false, "describe the command")
	cmd.Flags().BoolP("version", "V", false, "print the version")
	for name, words := range fs.choices {
		// This fails only for a flag that is missing or was registered before.
		_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(words, cobra.ShellCompDirectiveNoFileComp))
	}
	for _, sub := range c.Subcommands {
		cmd.AddCommand(sub.cobra(e, path+" "+sub.Name))
	}
	return cmd
}

// checkValues fails if pflag has taken a flag for the value of the one before it.
// Otherwise "--trace --json" would write a file called --json.
func (fs *Flags) checkValues() (err error) {
	fs.VisitAll(func(f *pflag.Flag) {
		if strings.HasPrefix(f.Value.String(), "--") {
			err = missingValue(f)
		}
	})
	return err
}

func helpTemplate(t *terminal.Terminal) string {
	heading := func(s string) string { return t.Paint(terminal.Bold, s+":") + "\n" }
	return heading("Usage") + `  {{.Annotations.forms}}
{{if not .HasParent}}  rpcping COMMAND [ARGUMENTS]
{{end}}
{{.Long}}
{{if .HasAvailableSubCommands}}
` + heading("Commands") + `{{range .Commands}}{{if .IsAvailableCommand}}  {{rpad .Name 10}} {{.Short}}
{{end}}{{end}}{{end}}
` + heading("Examples") + `{{.Example}}
{{with .Annotations.flags}}
` + heading("Flags") + `{{.}}{{end}}{{with .Annotations.common}}
` + heading("Common flags") + `{{.}}{{end}}{{if not .HasParent}}
'rpcping COMMAND --help' describes a command, and --version gives the version.
The exit status is 0 if every call succeeded, 1 if not, and 2 for bad usage.
{{end}}`
}

// describe lists the common flags, or the command's own, for --help.
func (fs *Flags) describe(common bool) string {
	group := pflag.NewFlagSet("", pflag.ContinueOnError)
	fs.VisitAll(func(f *pflag.Flag) {
		if f.DefValue == "0s" || strings.Contains(f.Usage, "default") {
			f.DefValue = "" // so that pflag adds no default to the usage's own
		}
		if fs.common[f.Name] == common {
			group.AddFlag(f)
		}
	})
	return group.FlagUsagesWrapped(helpWidth)
}

// flagError words an error of pflag's, as a usageError.
func flagError(cmd *cobra.Command, err error) error {
	if e, ok := errors.AsType[*pflag.InvalidValueError](err); ok {
		if isSwitch(e.GetFlag()) {
			return Usagef("%s takes no value", dashed(e.GetFlag()))
		}
		return Usagef("%s %q: %v", dashed(e.GetFlag()), e.GetValue(), e.Unwrap())
	}
	if e, ok := errors.AsType[*pflag.ValueRequiredError](err); ok {
		return missingValue(e.GetFlag())
	}
	if e, ok := errors.AsType[*pflag.InvalidSyntaxError](err); ok {
		return Usagef("%q is not a flag", e.GetSpecifiedFlag())
	}
	if e, ok := errors.AsType[*pflag.NotExistError](err); ok {
		if len(e.GetSpecifiedShortnames()) > 1 {
			return Usagef("unknown flag -%s; a flag that is a word takes two dashes", e.GetSpecifiedName())
		}
		if e.GetSpecifiedShortnames() != "" {
			return Usagef("unknown flag -%s", e.GetSpecifiedName())
		}
		var names []string
		cmd.Flags().VisitAll(func(f *pflag.Flag) { names = append(names, "--"+f.Name) })
		typed := "--" + e.GetSpecifiedName()
		return Usagef("unknown flag %s%s", typed, Suggest(typed, names))
	}
	return usageError{err}
}

func missingValue(f *pflag.Flag) error {
	what, _ := pflag.UnquoteUsage(f)
	return Usagef("%s needs a value: %[1]s %s", dashed(f), what)
}

func isSwitch(f *pflag.Flag) bool { return f.NoOptDefVal != "" }

// Suggest returns "; did you mean X?" for the names that word may be a slip of,
// or "". Cobra suggests only commands, so each name is dressed up as one.
func Suggest(word string, names []string) string {
	parent := new(cobra.Command)
	for _, name := range names {
		parent.AddCommand(&cobra.Command{Use: name, Run: func(*cobra.Command, []string) {}})
	}
	for distance := 1; distance <= min(2, len(strings.TrimLeft(word, "-"))/2); distance++ {
		parent.SuggestionsMinimumDistance = distance
		if near := parent.SuggestionsFor(word); len(near) > 0 {
			slices.Sort(near)
			return "; did you mean " + strings.Join(near, " or ") + "?"
		}
	}
	return ""
}
