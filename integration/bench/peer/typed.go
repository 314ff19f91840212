package main

import (
	"context"
	"fmt"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

// The typed program has one procedure, which reads or writes. Its messages have as
// much in them as those of NFS version 3.
type (
	typedArgs struct {
		File   []byte `xdr:"max=64"`
		Offset uint64
		Count  uint32 // to read
		Data   oncrpc.Payload
	}
	typedAttr struct {
		Type, Mode, Links, UID, GID      uint32
		Size, Used, Device, FSID, FileID uint64
		Atime, Mtime, Ctime              struct{ Seconds, Nanoseconds uint32 }
	}
	typedResult struct {
		Status uint32 `xdr:"union"`
		OK     struct {
			Attr    *typedAttr `xdr:"optional"`
			Written uint32
			Data    oncrpc.Payload
		} `xdr:"unioncase=0"`
	}
)

var typedProcedure = oncrpc.Procedure{Program: testprog.Program + 1, Version: 1, Number: 1, Inline: true}

func serveTyped(ctx context.Context) (string, error) {
	mux, attr := new(oncrpc.Mux), new(typedAttr)
	oncrpc.Handle(mux, typedProcedure, func(_ context.Context, _ *oncrpc.Request, args *typedArgs, result *typedResult) error {
		result.OK.Attr, result.OK.Written, result.OK.Data = attr, uint32(len(args.Data)), testprog.Pattern(int(args.Count))
		return nil
	})
	return serveHandler(ctx, mux)
}

func prepareTyped(ctx context.Context, addr string, cfg *load.Config) (load.Client, error) {
	conn, err := dial(ctx, addr)
	client := oncrpc.NewClient(conn, typedProcedure.Program, typedProcedure.Version, nil)
	cfg.NewOperation = func() load.Operation {
		args, result := &typedArgs{File: make([]byte, 32)}, new(typedResult)
		call := &oncrpc.Call{Procedure: typedProcedure.Number, Args: args, Result: result, MaxResult: 128}
		switch *op {
		case "read":
			args.Count, call.Sinks = uint32(*size), [][]byte{make([]byte, *size)}
		case "write":
			args.Data = make([]byte, *size)
		}
		return func(ctx context.Context) error {
			err := client.Do(ctx, call)
			if moved := len(result.OK.Data) + int(result.OK.Written); err == nil && moved != *size {
				return fmt.Errorf("%d bytes moved", moved)
			}
			return err
		}
	}
	return nil, err
}
