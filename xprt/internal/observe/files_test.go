package observe

import (
	"context"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	oteltrace "go.opentelemetry.io/otel/trace"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/trace"
)

// paths returns each span as the names from its root down, with its error and its file.
func paths(ended *tracetest.SpanRecorder) (paths []string) {
	byID := map[oteltrace.SpanID]sdktrace.ReadOnlySpan{}
	for _, s := range ended.Ended() {
		byID[s.SpanContext().SpanID()] = s
	}
	for _, s := range byID {
		path := s.Name()
		for p := byID[s.Parent().SpanID()]; p != nil; p = byID[p.Parent().SpanID()] {
			path = p.Name() + ">" + path
		}
		for _, a := range s.Attributes() {
			if a.Key == "error.type" || a.Key == "file.path" {
				path += " " + a.Value.AsString()
			}
		}
		if strings.Contains(s.Status().Description, "secret") {
			path += " and why"
		}
		paths = append(paths, path)
	}
	slices.Sort(paths)
	return paths
}

func TestFileOperations(t *testing.T) {
	for name, tc := range map[string]struct {
		oneIn         int
		caller, names bool
		want          []string
	}{
		"under a caller": {-1, true, true, []string{
			"app", "app>Open secret", "app>Open>Write secret", "app>Open>Write secret NOSPC and why",
			"app>Open>Write>op", "app>Open>Write>op NFS3ERR_NOSPC", "app>Open>op", "app>Stat secret", "app>Stat>op",
		}},
		"with no caller": {0, false, false, []string{
			"Open", "Open>Write", "Open>Write NOSPC", "Open>Write>op", "Open>Write>op NFS3ERR_NOSPC", "Open>op", "Stat", "Stat>op",
		}},
		"only what is kept": {-1, false, true, []string{"Open secret", "Open>Write secret NOSPC and why", "Open>Write>op NFS3ERR_NOSPC"}},
	} {
		t.Run(name, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				ended := tracetest.NewSpanRecorder()
				settings := Settings{
					TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(ended)), TraceOneIn: tc.oneIn,
					Recorder: trace.NewRecorder(nil), MethodName: func(_, _, _ uint32) string { return "op" },
				}
				c, files := open(t, settings, Client), NewFiles(settings, tc.names)
				do := func(ctx context.Context, name string, status uint32, cause error) context.Context {
					ctx, op := files.Start(ctx, name, "secret")
					roundTrip(ctx, c, callOf(100003, 3, 7, rpcmsg.Auth{}), replyOf(status), time.Millisecond)
					if cause != nil {
						cause = &fs.PathError{Op: name, Path: "secret", Err: cause}
					}
					op.Finish(cause)
					return ctx
				}
				ctx := t.Context()
				if tc.caller {
					ctx, _ = settings.TracerProvider.Tracer("test").Start(ctx, "app")
				}
				do(ctx, "Stat", 2, fs.ErrNotExist)
				file := do(ctx, "Open", 0, nil)
				do(file, "Write", 0, nil)
				do(file, "Write", 28, fmt.Errorf("wrapped: %w", syscall.ENOSPC))
				oteltrace.SpanFromContext(ctx).End()
				c.o.Close(ctx)
				files.Close()
				if got := paths(ended); !slices.Equal(got, tc.want) {
					t.Errorf("got %q, want %q", got, tc.want)
				}
			})
		})
	}
}

func TestFileOperationsAreFreeWithNoTracer(t *testing.T) {
	files := NewFiles(Settings{Recorder: trace.NewRecorder(nil)}, true)
	defer files.Close()
	if n := testing.AllocsPerRun(100, func() {
		_, op := files.Start(context.Background(), "Stat", "file")
		op.Finish(nil)
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}
