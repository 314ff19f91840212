package bridge

import (
	"errors"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
)

// A bridgeURL is one side of a bridge.
type bridgeURL struct {
	rdma     bool
	addr     string
	provider string // empty for that of --provider
}

// parseBridgeURL parses the value of --listen or --to.
func parseBridgeURL(flag, s string) (bridgeURL, error) {
	if s == "" {
		return bridgeURL{}, cli.Usagef("missing %s URL", flag)
	}
	scheme, addr, ok := strings.Cut(strings.TrimSpace(s), "://")
	port := map[string]string{"rdma": cli.RDMAPort, "tcp": cli.NFSTCPPort}[strings.ToLower(scheme)]
	if !ok || port == "" {
		return bridgeURL{}, cli.Usagef("%s %q: it must start with rdma:// or tcp://", flag, s)
	}
	rdma, listens := port == cli.RDMAPort, flag == "--listen"
	addr, query, hasQuery := strings.Cut(addr, "?")
	var provider string
	if hasQuery {
		options, err := url.ParseQuery(query)
		provider = strings.ToLower(options.Get("provider"))
		if err != nil || !rdma || len(options) != 1 || len(options["provider"]) != 1 || !slices.Contains(cli.ProviderNames, provider) {
			return bridgeURL{}, cli.Usagef("%s %q: the only option is ?provider=NAME, on rdma://, with one of %s", flag, s, strings.Join(cli.ProviderNames, ", "))
		}
	}
	addr = strings.Replace(strings.TrimSuffix(addr, "/"), "%25", "%", 1)
	if _, err := strconv.Atoi(addr); err == nil && listens {
		addr = ":" + addr
	}
	host, port, err := cli.SplitAddr(addr, port)
	switch {
	case err != nil:
		return bridgeURL{}, cli.Usagef("%s %q: %v", flag, s, err)
	case !listens && host == "":
		return bridgeURL{}, cli.Usagef("%s %q: it names no host", flag, s)
	case !listens && port == "0":
		return bridgeURL{}, cli.Usagef("%s %q: port 0 cannot be dialled", flag, s)
	case host == "" && !rdma:
		host = "127.0.0.1"
	}
	return bridgeURL{rdma, net.JoinHostPort(host, port), provider}, nil
}

// addRoute parses the value of --route.
func addRoute(routes map[uint32]Route, s string) error {
	name, addr, ok := strings.Cut(s, "=")
	if !ok {
		return errors.New("write PROGRAM=HOST:PORT, such as mount=192.0.2.2:20048")
	}
	program, err := cli.ParseProgram(name)
	if err != nil {
		return fmt.Errorf("the program: %w", err)
	}
	host, port, err := cli.SplitAddr(strings.TrimPrefix(addr, "tcp://"), "0")
	switch {
	case err != nil:
		return err
	case host == "" || port == "0":
		return errors.New("it needs both a host and a port")
	case routes[program].Addr != "":
		return fmt.Errorf("%s has a route already", cli.ProgramName(program))
	}
	known, _ := cli.FindProgram(program)
	routes[program] = Route{Addr: net.JoinHostPort(host, port), Version: max(known.Version, 1)}
	return nil
}
