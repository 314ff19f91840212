package provider_test

import (
	"context"
	"fmt"
	"log"

	"github.com/xprtrdma/xprtrdma/verbs/provider"
)

func Example() {
	// No RDMA device has a loopback address, so auto falls back.
	l, err := provider.Auto().Listen(context.Background(), "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	info := l.Info()
	fmt.Println(info.Provider.Name(), "gives a reason:", info.Note != "")
	// Output: iwarp gives a reason: true
}
