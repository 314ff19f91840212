//go:build lab

package knfsd_test

import (
	"slices"
	"testing"
)

func TestTsharkDecodes(t *testing.T) {
	eachClient(t, func(t *testing.T, c *client) {
		// The READ's length is a multiple of 4. On siw, tshark 4.0 calls knfsd's own reply
		// malformed when data that needs padding fills only part of its Write chunk.
		odd, even := noise(20_001), noise(20_000)
		c.put(t, even, c.remote("even"))
		capture := c.Capture(t)
		c.put(t, odd, c.remote("odd"))
		c.get(t, even, c.remote("even"))

		rows := capture.Decode(t, "rpcordma || nfs || iwarp_mpa.rep || _ws.malformed",
			"_ws.malformed", "iwarp_mpa.crc_flag", "nfs.procedure_v3", "rpc.msgtyp", "nfs.count3", "rpcordma.reads_count", "rpcordma.writes_count")
		if i := slices.IndexFunc(rows, func(row []string) bool { return row[0] != "" }); i >= 0 {
			t.Errorf("tshark finds a malformed packet: %q", rows[i])
		}
		// has reports whether some packet has these fields, from the first'th on.
		has := func(first int, fields ...string) bool {
			return slices.ContainsFunc(rows, func(row []string) bool { return slices.Equal(row[first:][:len(fields)], fields) })
		}
		for what, found := range map[string]bool{
			"Read chunk":                    has(5, "1", "0"),
			"WRITE call":                    has(2, "7", "0", "20001"),
			"WRITE reply":                   has(2, "7", "1", "20001"),
			"READ call with a Write chunk":  slices.ContainsFunc(rows, func(row []string) bool { return row[2] == "6" && row[3] == "0" && row[6] == "1" }),
			"READ reply with a Write chunk": has(2, "6", "1", "20000", "0", "1"),
		} {
			if !found {
				t.Errorf("tshark finds no %s", what)
			}
		}
		if crc := has(1, "1"); crc != c.crc {
			t.Errorf("siw agreed to CRC: %v, want %v", crc, c.crc)
		}
		if t.Failed() {
			t.Logf("%q", rows)
		}
	})
}
