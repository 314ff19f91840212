//go:build linux

package main

import (
	"fmt"
	"regexp"
	"slices"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

// A workload is what a row's contenders do, and under which conditions.
type workload struct {
	op          string
	size, depth int
	files       int // in the tree of small files
	count       int // of operations, if the round is not timed
	oneCore     bool
	busy        bool // every core has other work

	// Only rpcping heeds the rest.
	conns       int // each has the depth
	async       bool
	smallInline bool // 4 KiB, as with Linux
	noPolling   bool
	pool        bool // handlers do not run inline
}

type row struct {
	name string
	workload
}

// A group is a table: each column's contender runs each row's workload. Groups
// that have one name run together.
type group struct {
	name, title string
	rows        []row
	columns     []contender

	once bool // one round is enough

	// script, if set, is a shell script that prints the group's figures by itself.
	// $1 is "short" for a short run.
	script string
}

func newRow(op string, size, depth int) row {
	name := fmt.Sprintf("%s %s, depth %d", op, formatSize(size), depth)
	if size == 0 {
		name = fmt.Sprintf("%s, depth %d", map[string]string{"null": "NULL", "getattr": "GETATTR"}[op], depth)
	}
	return row{name, workload{op: op, size: size, depth: depth, conns: 1}}
}

// with returns the row under a condition.
func (r row) with(condition string, change func(*workload)) row {
	r.name += ", " + condition
	change(&r.workload)
	return r
}

func fileRow(name, op string, size, depth int) row {
	return row{name, workload{op: op, size: size, depth: depth, files: 512}}
}

// narrow keeps the rows and columns that match, and the columns that those need.
func (g group) narrow(rows, columns *regexp.Regexp) group {
	keep := map[string]bool{}
	for _, c := range g.columns {
		if columns.MatchString(c.name) {
			keep[c.name], keep[c.of], keep[c.insteadOfBase] = true, true, true
		}
	}
	g.rows = slices.DeleteFunc(slices.Clone(g.rows), func(r row) bool { return !rows.MatchString(r.name) })
	g.columns = slices.DeleteFunc(slices.Clone(g.columns), func(c contender) bool { return !keep[c.name] })
	return g
}

var (
	mainRows = []row{
		newRow("null", 0, 1), newRow("null", 0, 32),
		newRow("read", 4*kib, 32), newRow("write", 4*kib, 32),
		newRow("read", mib, 4), newRow("write", mib, 4),
	}
	smallRows = mainRows[:4]

	async    = rpcping("iwarp, async", "iwarp", "--async")
	blocking = rpcping("iwarp, blocking", "iwarp")
	roce     = rpcping("roce", "roce", "--async")
	tcp      = peers("TCP", "-transport", "tcp")
	shm      = rpcping("shm", "shm", "--async").comparedWithBases(async)
)

func groups(short bool) []group {
	return []group{
		{name: "transport", title: "The transports", rows: mainRows, columns: []contender{async, blocking, roce, tcp, shm}},
		sockets(), sizes(), conditions(), library(), instructions(), bridge(),
		client(), server(), million(short), security(), ciphers(), telemetry(), ibv(),
	}
}

func sockets() group {
	bare, udp := yardstick("bare TCP", "raw", "tcp"), yardstick("bare UDP", "raw", "udp")
	return group{name: "sockets", title: "Against bare sockets and libtirpc", rows: mainRows, columns: []contender{
		bare, yardstick("bare TCP, spinning", "raw", "spin").over(bare), yardstick("libtirpc", "tirpc").over(bare),
		blocking.over(bare), async.over(bare), udp, roce.over(udp),
	}}
}

func sizes() group {
	g := group{name: "sizes", title: "By size", columns: []contender{async, roce, tcp, shm}}
	for _, op := range []string{"read", "write"} {
		for _, size := range []int{1, 4, 8, 12, 16, 20, 32, 64, 256, 4096} {
			g.rows = append(g.rows, newRow(op, size*kib, 8))
		}
	}
	return g
}

func conditions() group {
	g := group{name: "conditions", title: "Under other conditions", columns: []contender{async, roce, shm}}
	for _, r := range []row{newRow("null", 0, 1), newRow("null", 0, 32)} {
		g.rows = append(g.rows, r,
			r.with("polling off", func(w *workload) { w.noPolling = true }),
			r.with("handlers on the pool", func(w *workload) { w.pool = true }),
			r.with("one core", func(w *workload) { w.oneCore = true }),
			r.with("all cores busy", func(w *workload) { w.busy = true }))
	}
	g.rows = append(g.rows,
		newRow("read", mib, 4).with("all cores busy", func(w *workload) { w.busy = true }),
		newRow("null", 0, 1).with("on each of 256 connections", func(w *workload) { w.conns = 256 }))
	return g
}

func library() group {
	return group{name: "library", title: "The library's own cost", rows: smallRows, columns: []contender{
		alone("memlink, async", "-transport", "memlink", "-async"),
		alone("memlink, blocking", "-transport", "memlink"),
		alone("memlink, typed", "-transport", "memlink", "-program", "typed"),
	}}
}

func instructions() group {
	g := library()
	g.name, g.title, g.once = "instructions", "Instructions for a call", true
	g.columns = append(g.columns, alone("iwarp, async", "-async", "-no-polling"), alone("TCP", "-transport", "tcp"))
	for i := range g.columns {
		g.columns[i].countInstructions = true
	}
	return g
}

func bridge() group {
	direct := peers("go-nfs on TCP", "-program", "gonfs", "-transport", "tcp", "-async")
	embedded := peers("go-nfs on iwarp", "-program", "gonfs", "-async")
	relayed := direct.named("TCP relay").behind(func(t *trial) []string {
		return []string{"peer", "-program", "relay", "-serve", "-to", t.addr}
	})
	bridged := func(provider string) contender {
		c := peers("bridge, "+provider, "-program", "gonfs", "-transport", provider, "-async")
		c.servers = direct.servers
		return c.behind(func(t *trial) []string {
			return []string{"rpcping", "bridge", "--provider", provider, "--listen", "rdma://" + listenAddr(), "--to", "tcp://" + t.addr}
		})
	}
	return group{
		name: "bridge", title: "go-nfs, embedded and behind the bridge",
		rows:    []row{newRow("getattr", 0, 32), newRow("read", 4*kib, 32), newRow("read", mib, 4), newRow("write", mib, 4)},
		columns: []contender{direct, embedded.over(direct), relayed, bridged("iwarp").over(relayed), bridged("roce").over(relayed)},
	}
}

func client() group {
	theirs := onFiles("libnfs", ganesha, libnfs)
	theirs.foreign = true
	return group{name: "client", title: "The NFS client", rows: []row{
		fileRow("Small files, one at a time", "open", smallSize, 1),
		fileRow("Small files, 16 at once", "open", smallSize, 16),
		fileRow("The same by `ReadFile`, one at a time", "readfile", smallSize, 1),
		fileRow("The same by `ReadFile`, 16 at once", "readfile", smallSize, 16),
		fileRow("`Read` of 4 KiB", "read", 4*kib, 1),
		fileRow("`Read` of 32 KiB", "read", 32*kib, 1),
		fileRow("`Write` of 4 KiB", "write", 4*kib, 1),
		fileRow("`ReadAt` of 1 MiB, 4 at once", "readat", mib, 4),
		fileRow("A walk of 512 files", "walk", smallSize, 1),
	}, columns: []contender{
		theirs,
		onFiles("xprt/nfs", ganesha, nfsClient("tcp")).over(theirs),
		onFiles("xprt/nfs, version 3", ganesha, nfsClient("tcp").with([]string{"-version", "3"})).over(theirs),
	}}
}

func server() group {
	theirs := onFiles("libnfs to Ganesha", ganesha, libnfs)
	theirs.foreign = true
	return group{name: "server", title: "The NFS server", rows: []row{
		fileRow("Small files, one at a time", "open", smallSize, 1),
		fileRow("Small files, 16 at once", "open", smallSize, 16),
		fileRow("Reads of 4 KiB, 32 at once", "readat", 4*kib, 32),
		fileRow("Reads of 1 MiB, 4 at once", "readat", mib, 4),
		fileRow("Writes of 1 MiB, 4 at once", "writeat", mib, 4),
	}, columns: []contender{
		theirs,
		onFiles("libnfs to nfsd", nfsd("tcp"), libnfs).over(theirs),
		onFiles("xprt/nfs to nfsd on iwarp", nfsd("iwarp"), nfsClient("iwarp")).over(theirs),
	}}
}

// million reads each file of a middling tree and of a large one once, to tell the cost
// of a file's first use from that of the tree's size. The server keeps all of the
// smallest tree open. -details shows the server's memory.
func million(short bool) group {
	files := 1_000_000
	if short {
		files = 20_000
	}
	g := group{name: "server", title: "The NFS server with many files", once: true, columns: []contender{
		onFiles("xprt/nfs to nfsd on iwarp", nfsd("iwarp"), nfsClient("iwarp")),
	}}
	for _, w := range []workload{{files: 1000, count: files / 5}, {files: files / 20, count: files / 20}, {files: files, count: files}} {
		w.op, w.size, w.depth = "open", smallSize, 16
		g.rows = append(g.rows, row{fmt.Sprintf("%d reads of %d small files, 16 at once", w.count, w.files), w})
	}
	return g
}

func kerberos(service string) contender {
	return peers(service, "-program", "kerberos", "-service", service)
}

func security() group {
	plain := peers("plain")
	return group{name: "security", title: "Kerberos and TLS, on iwarp", rows: mainRows, columns: []contender{
		plain, kerberos("krb5").over(plain), kerberos("krb5i").over(plain), kerberos("krb5p").over(plain),
		peers("TLS", "-program", "tls").over(plain),
	}}
}

func ciphers() group {
	g := group{name: "security", title: "Kerberos against its ciphers alone", rows: mainRows[4:]}
	for _, service := range []string{"krb5i", "krb5p"} {
		limit := alone(service+"'s ciphers", "-program", "ciphers", "-service", service)
		limit.foreign = true
		g.columns = append(g.columns, limit, kerberos(service).over(limit))
	}
	return g
}

func ibv() group {
	return group{name: "ibv", title: "ibv on a stand-in for a card", script: `
		time=1s; [ "$1" = long ] || time=100ms
		go test -tags ibv -run NONE -bench StandIn -benchtime $time ./verbs/ibv`}
}

func telemetry() group {
	recorder := []string{"--slow", "1s"}
	none := blocking.named("None")
	g := group{name: "telemetry", title: "Telemetry", columns: []contender{
		none,
		none.named("Recorder").withFlags(recorder...).over(none),
		none.named("Metrics").withOTLP("OTEL_TRACES_EXPORTER=none").over(none),
		none.named("Both, and 0.1% traced").withFlags(recorder...).
			withOTLP("OTEL_TRACES_SAMPLER=traceidratio", "OTEL_TRACES_SAMPLER_ARG=0.001").over(none),
	}}
	chunk := func(w *workload) { w.smallInline = true }
	for _, r := range []row{newRow("null", 0, 32), newRow("read", 4*kib, 32).with("in a chunk", chunk), newRow("write", 4*kib, 32).with("in a chunk", chunk)} {
		g.rows = append(g.rows, r.with("async", func(w *workload) { w.async = true }), r.with("blocking", func(*workload) {}))
	}
	return g
}
