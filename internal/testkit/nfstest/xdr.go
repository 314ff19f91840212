package nfstest

import (
	"encoding/binary"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// A call decodes arguments and encodes results. Arguments that are cut short make
// it panic, which the client gets as SYSTEM_ERR.
type call struct {
	req    *xprt.Request
	resp   *xprt.Response
	args   []byte
	flavor uint32 // of the credential
}

func (c *call) take(n int) []byte {
	b := c.args[:n:len(c.args)]
	c.args = c.args[rpcmsg.Padded(n):]
	return b
}

func (c *call) word() uint32   { return binary.BigEndian.Uint32(c.take(4)) }
func (c *call) uint64() uint64 { return binary.BigEndian.Uint64(c.take(8)) }
func (c *call) string() string { return string(c.take(int(c.word()))) }

func (c *call) data() []byte {
	data, next, err := c.req.Payload(len(c.req.Msg) - len(c.args))
	if err != nil {
		panic(err)
	}
	c.args = c.req.Msg[next:]
	return data
}

func (c *call) put(words ...uint32) {
	for _, w := range words {
		c.resp.Msg = binary.BigEndian.AppendUint32(c.resp.Msg, w)
	}
}

func (c *call) put64(values ...uint64) {
	for _, v := range values {
		c.resp.Msg = binary.BigEndian.AppendUint64(c.resp.Msg, v)
	}
}

func (c *call) putBool(v bool) bool {
	c.put(map[bool]uint32{true: 1}[v])
	return v
}

func (c *call) putString(s string) {
	c.put(uint32(len(s)))
	c.resp.Msg = append(append(c.resp.Msg, s...), rpcmsg.Padding(len(s))...)
}

func (c *call) putData(data []byte) {
	c.put(uint32(len(data)))
	c.resp.Payloads = append(c.resp.Payloads, xprt.Payload{Position: len(c.resp.Msg), Data: data})
}

// reserve appends a word, and returns a function that sets it.
func (c *call) reserve() (set func(uint32)) {
	at := len(c.resp.Msg)
	c.put(0)
	return func(w uint32) { binary.BigEndian.PutUint32(c.resp.Msg[at:], w) }
}
