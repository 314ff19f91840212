package verbs_test

import (
	"fmt"
	"testing"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// Traces and errors carry these names, and devices report these numbers.
func TestNames(t *testing.T) {
	for v, want := range map[fmt.Stringer]string{
		verbs.OpSend: "SEND", verbs.OpWriteWithImm: "RDMA_WRITE_WITH_IMM", verbs.OpFetchAdd: "ATOMIC_FETCH_AND_ADD",
		verbs.OpLocalInv: "LOCAL_INV", verbs.OpRecvWriteImm: "RECV_RDMA_WITH_IMM", verbs.Opcode(13): "opcode 13",

		verbs.StatusSuccess: "SUCCESS", verbs.StatusFlushed: "WR_FLUSH_ERR", verbs.StatusRemoteAccess: "REM_ACCESS_ERR",
		verbs.StatusRNRRetryExceeded: "RNR_RETRY_EXC_ERR", verbs.StatusFatal: "FATAL_ERR",
		verbs.StatusGeneral: "GENERAL_ERR", verbs.Status(22): "status 22",
	} {
		if got := v.String(); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestOpSet(t *testing.T) {
	for op := range 256 {
		if got := verbs.OpSet(1 << verbs.OpRead).Has(verbs.Opcode(op)); got != (op == int(verbs.OpRead)) {
			t.Errorf("Has(%d) = %t", op, got)
		}
	}
}
