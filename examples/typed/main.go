// Typed makes typed calls to the native example, and copies the file that it
// serves to standard output.
//
//	typed [-provider NAME] ADDR
package main

import (
	"context"
	"flag"
	"io"
	"log"
	"os"
	"time"

	"github.com/xprtrdma/xprtrdma/examples/blob"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

func main() {
	providerName := flag.String("provider", "auto", "auto, roce, iwarp or ibv")
	flag.Parse()
	if flag.NArg() != 1 {
		log.Fatal("usage: typed [-provider NAME] ADDR")
	}
	if err := fetch(context.Background(), *providerName, flag.Arg(0), os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func fetch(ctx context.Context, providerName, addr string, w io.Writer) error {
	p, err := provider.New(providerName, nil)
	if err != nil {
		return err
	}
	conn, err := xprt.Dial(ctx, p, addr, nil)
	if err != nil {
		return err
	}
	defer conn.Close()
	client := oncrpc.NewClient(conn, blob.Program, blob.Version, &oncrpc.Config{Timeout: time.Minute})

	var size uint64
	if err := client.Call(ctx, blob.Size, nil, &size); err != nil {
		return err
	}
	buf := make([]byte, 1<<20)
	for offset := uint64(0); offset < size; {
		var result blob.ReadResult
		err := client.Do(ctx, &oncrpc.Call{
			Procedure: blob.Read,
			Args:      &blob.ReadArgs{Offset: offset, Count: uint32(len(buf))},
			Result:    &result,
			Sinks:     [][]byte{buf}, // the server writes result.Data here
		})
		if err != nil {
			return err
		}
		if len(result.Data) == 0 {
			return io.ErrUnexpectedEOF
		}
		if _, err := w.Write(result.Data); err != nil {
			return err
		}
		offset += uint64(len(result.Data))
	}
	return nil
}
