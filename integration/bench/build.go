//go:build linux

package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"os/exec"
	"path/filepath"
	"strings"
)

// recipes has a shell script for each program. It runs at the top of the checkout,
// and makes the file $1.
var recipes = map[string]string{
	"rpcping": `go build -o "$1" ./cmd/rpcping`,
	"peer":    `go -C integration build -o "$1" ./bench/peer`,
	"raw":     `go build -o "$1" integration/bench/yardsticks/raw.go`,
	"tirpc": `flags=$(pkg-config --cflags --libs libtirpc)
		${CC:-cc} -O2 -Wall -Wextra -pthread -o "$1" integration/bench/yardsticks/tirpc.c $flags`,
	"libnfs": `tree=$(integration/lab/lab debs libnfs-dev)
		${CC:-cc} -O2 -Wall -I "$tree/usr/include" -Wl,--wrap=rpc_queue_pdu -o "$1" \
			integration/bench/yardsticks/libnfs.c "$tree"/usr/lib/*/libnfs.a`,
	"ganesha": `rpcbind=$(integration/lab/lab debs rpcbind)
		ganesha=$(integration/lab/lab debs nfs-ganesha nfs-ganesha-vfs)
		printf '#!/bin/sh\nexec "%s" "%s" "%s" "$@"\n' "$PWD/integration/bench/yardsticks/ganesha.sh" "$rpcbind" "$ganesha" >"$1"
		chmod +x "$1"`,
}

// baseRecipes make this project's programs as the commit $2 has them. The peer
// and its load loop are the checkout's, so that only the library differs.
var baseRecipes = map[string]string{
	"rpcping": `mkdir "$1.src"; git archive "$2" | tar -x -C "$1.src"
		go -C "$1.src" build -o "$1" ./cmd/rpcping`,
	"peer": `mkdir "$1.src"; git archive "$2" | tar -x -C "$1.src"
		for dir in integration/bench/peer internal/loadgen/load; do rm -rf "$1.src/$dir"; cp -R $dir "$1.src/$dir"; done
		cd "$1.src/integration"
		go build -o "$1" ./bench/peer 2>/dev/null || go build -tags old -o "$1" ./bench/peer`,
}

var errBuild = errors.New("cannot build")

type built struct {
	path string
	err  error
}

// program returns the path of a program, which it builds the first time.
func (r *rig) program(ctx context.Context, name string, atBase bool) (string, error) {
	recipe := recipes[name]
	if atBase && baseRecipes[name] != "" {
		recipe, name = baseRecipes[name], name+"-base"
	}
	b, ok := r.programs[name]
	if !ok {
		log.Printf("building %s", name)
		b.path = filepath.Join(r.dir, name)
		cmd := r.shell(ctx, recipe, b.path, r.base)
		cmd.Env = append(cmd.Environ(), "CGO_ENABLED=0")
		if _, err := output(cmd); err != nil {
			b.err = fmt.Errorf("%w %s: %w", errBuild, name, err)
		}
		r.programs[name] = b
	}
	return b.path, b.err
}

// shell prepares a script to run at the top of the checkout.
func (r *rig) shell(ctx context.Context, script string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "sh", append([]string{"-ec", script, "sh"}, args...)...)
	cmd.Dir = r.root
	return cmd
}

// output runs cmd, and puts its standard error into its error.
func output(cmd *exec.Cmd) (string, error) {
	out, err := cmd.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%w: %s", err, bytes.TrimSpace(exit.Stderr))
	}
	return strings.TrimSpace(string(out)), err
}
