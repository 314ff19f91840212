//go:build !linux && !darwin

package sock

import "net"

func newRaw(net.Conn, bool) Socket { return nil }
