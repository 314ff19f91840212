package rpcmsg

import (
	"slices"
	"testing"
)

func TestPayloadsGoBack(t *testing.T) {
	msg := []byte("xid.typeAAAABBBB")
	payloads := []payload{{12, []byte("12345")}, {12, nil}, {16, []byte("6789")}}
	const want = "xid.typeAAAA12345\x00\x00\x00BBBB6789"
	if added, err := CheckPayloads(msg, payloads); err != nil || int(added) != len(want)-len(msg) {
		t.Errorf("CheckPayloads: %d, %v", added, err)
	}
	b := make([]byte, 0, 64)
	if n := testing.AllocsPerRun(10, func() { b = AppendWhole(b[:0], msg, payloads) }); n != 0 || string(b) != want {
		t.Errorf("got %q with %v allocations", b, n)
	}
	for _, bad := range [][]payload{{{Position: 4}}, {{Position: 10}}, {{Position: 20}}, {{Position: 16}, {Position: 12}}} {
		if _, err := CheckPayloads(msg, bad); err == nil {
			t.Errorf("%v passed", bad)
		}
	}
}

func TestRefusal(t *testing.T) {
	start := AppendWords(nil, 7, TypeCall, RPCVersion, 1, 1, 1)
	for name, c := range map[string]struct{ call, want []byte }{
		"RPC version 3":   {AppendWords(nil, 7, TypeCall, 3), AppendWords(nil, 7, TypeReply, 1, RPCMismatch, 2, 2)},
		"long credential": {AppendWords(slices.Clip(start), AuthSys, 401), AppendWords(nil, 7, TypeReply, 1, AuthError, 1)},
		"long verifier":   {AppendWords(slices.Clip(start), AuthNone, 0, AuthNone, 401), AppendWords(nil, 7, TypeReply, 1, AuthError, 3)},
		"cut off":         {start, AppendAccepted(nil, 7, GarbageArgs)},
	} {
		var call Call
		_, err := call.Parse(c.call)
		reply := call.Refusal(err)
		if got := reply.Append(nil); err == nil || !slices.Equal(got, c.want) {
			t.Errorf("%s: %v gives %x, want %x", name, err, got, c.want)
		}
	}
}
