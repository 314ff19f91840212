//go:build !amd64

package wire

const canFold = false

func fold(*[foldedLen]byte, uint32, []byte) { panic("wire: fold needs amd64") }
