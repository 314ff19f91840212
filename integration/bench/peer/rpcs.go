//go:build !old

package main

import (
	"sync"

	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

func init() {
	var mu sync.Mutex
	var clients []*xprt.Client
	countRPCs = func(cfg *nfs.Config) {
		cfg.Wrap = func(c *xprt.Client) nfs.Conn {
			mu.Lock()
			defer mu.Unlock()
			clients = append(clients, c)
			return c
		}
	}
	rpcs = func() (total uint64) {
		mu.Lock()
		defer mu.Unlock()
		for _, c := range clients {
			total += c.Stats().Calls
		}
		return total
	}
}
