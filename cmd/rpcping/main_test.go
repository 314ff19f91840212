package main

import (
	"bytes"
	"context"
	"os"
	"strings"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "OTEL_") {
			os.Unsetenv(name)
		}
	}
	goleak.VerifyTestMain(m)
}

// An outcome is what a run of rpcping left behind.
type outcome struct {
	status         int
	stdout, stderr string
}

// rpcping runs the program in this process.
func rpcping(t *testing.T, args ...string) outcome {
	t.Helper()
	return rpcpingContext(t.Context(), args...)
}

func rpcpingContext(ctx context.Context, args ...string) outcome {
	var stdout, stderr bytes.Buffer
	status := run(ctx, args, &stdout, &stderr)
	return outcome{status, stdout.String(), stderr.String()}
}
