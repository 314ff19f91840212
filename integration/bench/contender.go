//go:build linux

package main

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loopback"
)

// A contender is a column: a client, and the servers that it needs.
type contender struct {
	name string
	of   string // the column whose rate this one's is given as a multiple of

	// Each server prints its address, or its port on 127.0.0.1, and the next
	// process is given that. The client prints a sample as JSON.
	servers []command
	client  command

	otel      []string // variables that turn on telemetry by OTLP
	needsTree bool     // it works on the tree of files, in namespaces of its own

	countInstructions bool

	foreign       bool   // it has none of this project's code, so is the same at any commit
	insteadOfBase string // the column of the base commit to compare with, if not itself
	atBase        bool   // it runs the base commit's programs
}

// A command returns a command line. Its first word is a key of recipes.
type command func(*trial) []string

// A trial is one run of a contender.
type trial struct {
	workload
	duration time.Duration
	addr     string // of the last server that was started
	dir      string // the tree of files, or a directory that the ends share
}

func (t *trial) seconds() string { return fmt.Sprint(t.duration.Seconds()) }

func (c contender) named(name string) contender {
	c.name = name
	return c
}

func (c contender) over(base contender) contender {
	c.of = base.name
	return c
}

// comparedWithBases is for a column that older commits lack.
func (c contender) comparedWithBases(other contender) contender {
	c.insteadOfBase = other.name
	return c
}

// behind puts a process between the contender's server and its client.
func (c contender) behind(middle command) contender {
	c.servers = append(slices.Clone(c.servers), middle)
	return c
}

// withFlags adds flags at both ends.
func (c contender) withFlags(flags ...string) contender {
	c.servers, c.client = []command{c.servers[0].with(flags)}, c.client.with(flags)
	return c
}

func (c contender) withOTLP(variables ...string) contender {
	c.otel = variables
	return c
}

func (c command) with(flags []string) command {
	return func(t *trial) []string { return append(c(t), flags...) }
}

// listenAddr gives each server a host of its own, since roce needs one.
func listenAddr() string { return netip.AddrPortFrom(loopback.Addr(), 0).String() }

// rpcping is 'rpcping bench' against 'rpcping serve'.
func rpcping(name, provider string, clientFlags ...string) contender {
	common := func(t *trial) []string {
		return []string{"--provider", provider, fmt.Sprint("--no-polling=", t.noPolling)}
	}
	server := func(t *trial) []string {
		return append([]string{"rpcping", "serve", "--listen", listenAddr(), fmt.Sprint("--pool=", t.pool)}, common(t)...)
	}
	client := func(t *trial) []string {
		args := slices.Concat([]string{
			"rpcping", "bench", t.addr, fmt.Sprint("--async=", t.async), "--json", "--timeout", "10s", "--duration", t.seconds(),
			"--op", t.op, "--size", strconv.Itoa(t.size), "--depth", strconv.Itoa(t.depth), "--conns", strconv.Itoa(t.conns),
		}, common(t), clientFlags)
		if t.smallInline {
			return append(args, "--inline-size", "4k")
		}
		return args
	}
	return contender{name: name, servers: []command{server}, client: client}
}

// peer is the client in the directory of that name.
func peer(t *trial) []string {
	return []string{
		"peer", "-to", t.addr, "-dir", t.dir, "-duration", t.duration.String(), "-count", strconv.Itoa(t.count),
		"-op", t.op, "-size", strconv.Itoa(t.size), "-depth", strconv.Itoa(t.depth), "-files", strconv.Itoa(t.files),
	}
}

// alone is a peer that is its own server.
func alone(name string, flags ...string) contender {
	return contender{name: name, client: command(peer).with(flags)}
}

// peers is a peer at each end.
func peers(name string, flags ...string) contender {
	server := func(t *trial) []string { return []string{"peer", "-serve", "-dir", t.dir} }
	return contender{name: name, servers: []command{server}, client: peer}.withFlags(flags...)
}

// yardstick is one of those in the directory of that name that have a server too.
func yardstick(name string, start ...string) contender {
	server := func(t *trial) []string {
		return append(slices.Clone(start), t.op, strconv.Itoa(t.size), strconv.Itoa(t.depth), t.seconds())
	}
	client := func(t *trial) []string {
		_, port, _ := strings.Cut(t.addr, ":")
		return append(server(t), port)
	}
	return contender{name: name, servers: []command{server}, client: client, foreign: true}
}

// onFiles is an NFS client and its server.
func onFiles(name string, server, client command) contender {
	return contender{name: name, servers: []command{server}, client: client, needsTree: true}
}

func ganesha(t *trial) []string { return []string{"ganesha", t.dir} }

func libnfs(t *trial) []string {
	host, port, _ := strings.Cut(t.addr, ":")
	url := "nfs://" + host + "/"
	if port != "2049" { // It is not Ganesha, so there is no rpcbind, and MOUNT shares the port.
		url += "?nfsport=" + port + "&mountport=" + port
	}
	return []string{"libnfs", url, t.op, strconv.Itoa(t.size), strconv.Itoa(t.depth), strconv.Itoa(t.files), t.seconds()}
}

func nfsd(transport string) command {
	return func(t *trial) []string {
		return []string{"peer", "-serve", "-program", "nfsd", "-transport", transport, "-dir", t.dir}
	}
}

func nfsClient(transport string) command {
	return command(peer).with([]string{"-program", "nfs", "-transport", transport})
}
