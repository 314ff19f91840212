package ibv_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/xprtrdma/xprtrdma/verbs/ibv"
)

// A program can tell a build or an address without a device from other errors,
// and turn to another provider. No device has a loopback address.
func Example() {
	p := ibv.New(&ibv.Config{TrafficClass: 26 << 2})
	l, err := p.Listen(context.Background(), "127.0.0.1:0")
	switch {
	case errors.Is(err, errors.ErrUnsupported), errors.Is(err, ibv.ErrNoDevice):
		fmt.Println("no card here")
	case err != nil:
		fmt.Println(err)
	default:
		l.Close()
	}
	// Output: no card here
}
