//go:build linux

package roce_test

import (
	"context"
	"fmt"
	"log"
	"math/rand/v2"

	"github.com/xprtrdma/xprtrdma/verbs/roce"
)

// Pass the provider to xprt.Dial or xprt.Listen to carry RPC. This example only
// asks whether a host speaks RoCE.
func Example() {
	ctx := context.Background()
	p := roce.New(nil)

	// A process needs an address to itself, and any in 127.0.0.0/8 will do.
	host := fmt.Sprintf("127.255.%d.%d", rand.N(255), rand.N(255))
	l, err := p.Listen(ctx, host+":20049")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()

	fmt.Println("RoCE answers:", p.Probe(ctx, host) == nil)
	// Output: RoCE answers: true
}
