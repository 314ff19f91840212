package nfsd_test

import (
	"context"
	"log"
	"net/netip"

	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
)

func Example() {
	ctx := context.Background()
	dir, err := nfsd.OpenDir("/srv/data", nil) // or nfsd.FS(fsys), which is read-only
	if err != nil {
		log.Fatal(err)
	}
	defer dir.Close()
	srv, err := nfsd.New(dir, &nfsd.Config{Allow: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}})
	if err != nil {
		log.Fatal(err)
	}
	defer srv.Close()
	err = srv.ListenAndServe(ctx, "192.0.2.1", "192.0.2.1") // RDMA on 20049, TCP on 2049
	if err != nil {
		log.Print(err)
	}
}
