package main

import (
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
)

// released returns the words of each line of a list in testdata.
func released(t *testing.T, name string) (rows [][]string) {
	t.Helper()
	text, err := os.ReadFile("testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(text)) {
		if !strings.HasPrefix(line, "#") {
			rows = append(rows, strings.Fields(line))
		}
	}
	return rows
}

func TestReleasedFlags(t *testing.T) {
	for _, row := range released(t, "released-flags.txt") {
		command, flag := row[0], "--"+row[1]
		if len(row[1]) == 1 {
			flag = flag[1:]
		}
		// A flag that is unknown or refuses its value fails before --help is obeyed.
		rpcping(t, slices.Concat([]string{command, flag}, row[2:], []string{"--help"})...).want(t, cli.ExitOK, "Usage:")
	}
}

func TestReleasedJSON(t *testing.T) {
	rows := released(t, "released-json.txt")
	server, _ := startServe(t, "--provider", "iwarp")
	client := func(args ...string) outcome {
		return rpcping(t, append(args, server, "--provider", "iwarp", "--json")...)
	}
	_, nfs := startNFS(t.Context(), t, nfstest.Faults{})
	writeFile(t, "a", []byte("data"))
	rping, _ := rpingPair(t, []string{"-c", "1"}, "--json")
	for command, res := range map[string]outcome{
		"ping": client("-c", "1"), "bench": client("bench", "-c", "1"), "doctor": client("doctor", "--mount-port", "1"),
		"nfs": nfs("nfs put a @:/export/a --json"), "rping": rping,
	} {
		var object any
		if err := json.Unmarshal([]byte(res.stdout), &object); err != nil {
			t.Fatalf("%s: %v: %+v", command, err, res)
		}
		types := map[string]string{}
		jsonTypes(types, "", object)
		for _, row := range rows {
			if got := types["."+row[1]]; (row[0] == command || row[0] == "*") && got != row[2] {
				t.Errorf("%s: %s is %q, and was released as a %s", command, row[1], got, row[2])
			}
		}
	}
}

// jsonTypes notes the type of each value in v by its path. An array adds nothing to a path.
func jsonTypes(types map[string]string, path string, v any) {
	switch v := v.(type) {
	case map[string]any:
		for name, member := range v {
			jsonTypes(types, path+"."+name, member)
		}
	case []any:
		for _, element := range v {
			jsonTypes(types, path, element)
		}
	case string:
		types[path] = "string"
	case float64:
		types[path] = "number"
	case bool:
		types[path] = "boolean"
	}
}
