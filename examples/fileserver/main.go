// Fileserver exports the directory that is its argument to this machine, by RDMA
// and TCP. To serve others, listen on another address and set Config.Allow.
package main

import (
	"context"
	"log"
	"os"

	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
)

func main() {
	dir, err := nfsd.OpenDir(os.Args[len(os.Args)-1], nil)
	if err != nil {
		log.Fatal(err)
	}
	srv, err := nfsd.New(dir, nil)
	if err != nil {
		log.Fatal(err)
	}
	log.Fatal(srv.ListenAndServe(context.Background(), "127.0.0.1:20049", "127.0.0.1:2049"))
}
