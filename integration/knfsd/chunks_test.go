//go:build lab

package knfsd_test

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

// Each size from well under the threshold to just over it is written and read.
func TestInlineThreshold(t *testing.T) {
	const smallest, largest = 3500, 4100
	eachClient(t, func(t *testing.T, c *client) {
		c.Run(t, "touch %s/file", c.dir)
		s, file := c.dial(t, nil), c.handle(t, "file")
		var whole []byte
		for size := smallest; size <= largest; size++ {
			data := noise(size)
			write(t, s, file, len(whole), oncrpc.Payload(data), 0)
			if got, err := s.read(t.Context(), file, len(whole), make([]byte, size)); err != nil || !bytes.Equal(got, data) {
				t.Fatalf("%d bytes came back as %d others (%v)", size, len(got), err)
			}
			whole = append(whole, data...)
		}
		c.checkFile(t, "file", whole)
		stats := s.Stats()
		for kind, n := range map[string]uint64{"Read": stats.ReadChunks, "Write": stats.WriteChunks} {
			if n == 0 || n > largest-smallest {
				t.Errorf("%d %s chunks: the sizes do not cross the threshold", n, kind)
			}
		}
		if stats.Reconnects != 0 {
			t.Errorf("%d reconnects", stats.Reconnects)
		}
	})
}

func TestChunkKinds(t *testing.T) {
	eachClient(t, func(t *testing.T, c *client) {
		c.Run(t, "cd %s; touch file; mkdir many; cd many; seq 500 | xargs touch", c.dir)
		s, file, many := c.dial(t, nil), c.handle(t, "file"), c.handle(t, "many")
		data := noise(200_003)
		trace := c.Trace(t, "rpcrdma:*")

		write(t, s, file, 0, oncrpc.Payload(data[:101]), 0)
		write(t, s, file, 101, oncrpc.Payload(data[101:100_000]), 0)
		write(t, s, file, 100_000, data[100_000:], 0)
		if got, err := s.read(t.Context(), file, 0, make([]byte, 300_000)); err != nil || !bytes.Equal(got, data) {
			t.Errorf("%d bytes came back as %d others (%v)", len(data), len(got), err)
		}
		if names := s.list(t, many); len(names) != 502 || !slices.Contains(names, "500") {
			t.Errorf("listed %d names, want 502", len(names))
		}

		used := chunksUsed(t, trace.Stop(t))
		for i, want := range []string{"", "read", "position-zero read", "write", "reply"} {
			if got, ok := used[s.xids[i]]; !ok || got != want {
				t.Errorf("call %d (XID %#x): knfsd traced the chunks %q, want %q\n%s", i, s.xids[i], got, want, trace.Text)
			}
		}
		c.checkFile(t, "file", data)
	})
}

// chunksUsed says, for each XID in knfsd's trace of one call at a time, which chunks it moved.
func chunksUsed(t *testing.T, events []lab.Event) map[uint32]string {
	t.Helper()
	kinds := map[uint32]map[string]bool{}
	call := map[string]bool{}
	for _, e := range events {
		switch e.Name {
		case "svcrdma_wc_recv":
			call = map[string]bool{}
		case "svcrdma_decode_rqst":
			kinds[xidOf(t, e)] = call
		case "svcrdma_decode_rseg":
			if e.Field("position") == "0" {
				call["position-zero"] = true
			}
		default:
			for _, kind := range []string{"read", "write", "reply"} {
				if e.Name == fmt.Sprintf("svcrdma_post_%s_chunk", kind) {
					call[kind] = true
				}
			}
		}
	}
	used := map[uint32]string{}
	for xid, call := range kinds {
		used[xid] = strings.Join(slices.Sorted(maps.Keys(call)), " ")
	}
	return used
}

func xidOf(t *testing.T, e lab.Event) uint32 {
	t.Helper()
	xid, err := strconv.ParseUint(e.Field("xid"), 0, 32)
	if err != nil {
		t.Fatalf("%v: %v", e, err)
	}
	return uint32(xid)
}
