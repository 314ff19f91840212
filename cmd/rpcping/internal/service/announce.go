package service

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/xprt/rpcbind"
)

const (
	// renewTicks is how often the host's rpcbind is looked at again. It forgets
	// all when it restarts, and an NFS server clears NFS's entries when it starts or stops.
	renewTicks = 5

	// rpcbindTimeout keeps a stuck rpcbind from holding up the start or the end.
	rpcbindTimeout = 5 * time.Second
)

// An announcer keeps the listeners known on port 111 until ctx ends.
type announcer interface {
	run(ctx context.Context) error
}

// mappings lists NFS on every listener, and on TCP's also MOUNT and the other
// programs. The server itself tells a client which versions it has.
func (s *Service) mappings() (all []rpcbind.Mapping) {
	for _, l := range s.Listeners {
		all = append(all, rpcbind.Mappings(l.Network(), l.Bound, cli.NFSProgram, 3, 4)...)
		if l.tcp == nil {
			continue
		}
		all = append(all, rpcbind.Mappings("tcp", l.Bound, cli.MountProgram, 3)...)
		for _, program := range slices.Sorted(maps.Keys(s.Programs)) {
			if program != cli.NFSProgram && program != cli.MountProgram {
				all = append(all, rpcbind.Mappings("tcp", l.Bound, program, s.Programs[program])...)
			}
		}
	}
	return all
}

// announce makes the listeners known, through the host's rpcbind if there is one.
func (s *Service) announce(ctx context.Context) (announcer, error) {
	r := &registrar{Service: s, extra: map[netip.AddrPort]net.Listener{}, told: map[string]bool{}}
	err := r.renew(ctx)
	if err == nil {
		return r, nil
	}
	r.unfollow()
	if !errors.Is(err, rpcbind.ErrUnreachable) {
		_ = r.withdraw() // in case Register could not undo what it had added; the first error is the one to report
		return nil, err
	}
	return s.respond(ctx)
}

// A responder answers in place of rpcbind, at the listeners' addresses and only
// to the clients that are allowed.
type responder struct {
	rpcbind.Responder
	listeners []net.Listener
}

func (s *Service) respond(ctx context.Context) (announcer, error) {
	var hosts []string
	for _, l := range s.Listeners {
		if l.Bound.Addr().IsUnspecified() {
			hosts = []string{""}
			break
		}
		hosts = append(hosts, l.Bound.Addr().String())
	}
	slices.Sort(hosts)
	r := new(responder)
	for _, host := range slices.Compact(hosts) {
		l, err := s.gate.listen(ctx, net.JoinHostPort(host, s.RpcbindPort))
		if errors.Is(err, os.ErrPermission) {
			return nil, fmt.Errorf("this host runs no rpcbind, and answering in its place needs root or CAP_NET_BIND_SERVICE: %w", err)
		}
		if err != nil {
			return nil, fmt.Errorf("this host's rpcbind cannot be reached, and this program cannot answer in its place: %w", err)
		}
		r.listeners, s.closers = append(r.listeners, l), append(s.closers, l)
	}
	return r, r.Set(s.mappings())
}

func (r *responder) run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, l := range r.listeners {
		group.Go(func() error { return r.Serve(ctx, l) })
	}
	return group.Wait()
}

// A registrar keeps the listeners registered with the host's rpcbind. That holds
// one port for each program, version and netid, and the registrar never replaces
// another's. One goroutine uses it at a time.
type registrar struct {
	*Service
	extra   map[netip.AddrPort]net.Listener // see follow
	serving sync.WaitGroup                  // the extra listeners
	told    map[string]bool                 // the warnings of the last round
}

func (r *registrar) run(ctx context.Context) error {
	failing := false
	Every(ctx, renewTicks*r.Tick, func() {
		err := r.renew(ctx)
		if err != nil && !failing && ctx.Err() == nil {
			r.Log.Log(slog.LevelWarn, "cannot register with rpcbind", Cause(err))
		}
		failing = err != nil
	})
	r.unfollow()
	if err := r.withdraw(); err != nil && !errors.Is(err, rpcbind.ErrUnreachable) {
		r.Log.Log(slog.LevelWarn, "cannot withdraw from rpcbind", Cause(err))
	}
	return nil
}

func sameKey(m rpcbind.Mapping) func(rpcbind.Mapping) bool {
	return func(n rpcbind.Mapping) bool {
		return m.Program == n.Program && m.Version == n.Version && m.NetID == n.NetID
	}
}

// renew registers what is missing, and sees to the entries that others hold.
func (r *registrar) renew(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, rpcbindTimeout)
	defer cancel()
	held, err := r.HostRpcbind.List(ctx)
	if err != nil {
		return err
	}
	wanted := r.mappings()
	var missing []rpcbind.Mapping
	followed, warnings := map[netip.AddrPort]bool{}, map[string]bool{}
	for _, m := range wanted {
		i := slices.IndexFunc(held, sameKey(m))
		if i < 0 {
			missing = append(missing, m)
			continue
		}
		// A client takes only the port from rpcbind, and goes to the address that it mounts.
		port := held[i].Addr.Port()
		ours := func(n rpcbind.Mapping) bool { return sameKey(m)(n) && n.Addr.Port() == port }
		if slices.ContainsFunc(wanted, ours) {
			continue
		}
		addr := netip.AddrPortFrom(m.Addr.Addr(), port)
		if isTCP := m.NetID == "tcp" || m.NetID == "tcp6"; isTCP && r.follow(ctx, addr) {
			followed[addr] = true
			continue
		}
		warnings[fmt.Sprintf("program %d on %s is at port %d", m.Program, m.NetID, port)] = true
	}
	for addr, l := range r.extra {
		if !followed[addr] {
			_ = l.Close() // its Serve has nobody to report to
			delete(r.extra, addr)
		}
	}
	for _, text := range slices.Sorted(maps.Keys(warnings)) {
		if !r.told[text] {
			r.Log.Log(slog.LevelWarn, "rpcbind sends clients to another server", slog.String("entry", text))
		}
	}
	r.told = warnings
	if len(missing) == 0 {
		return nil
	}
	return r.HostRpcbind.Register(ctx, missing)
}

// follow listens on addr too if [Service.Follows] asks for that, and reports whether it does.
func (r *registrar) follow(ctx context.Context, addr netip.AddrPort) bool {
	if r.extra[addr] != nil {
		return true
	}
	if r.Follows == nil || !r.Follows(ctx, addr.Port()) {
		return false
	}
	l, err := r.gate.listen(ctx, addr.String())
	if err != nil {
		return false
	}
	r.extra[addr] = l
	r.serving.Go(func() { _ = r.TCP.Serve(l) }) // it ends when renew or unfollow closes l
	return true
}

// unfollow closes the listeners that follow opened.
func (r *registrar) unfollow() {
	for _, l := range r.extra {
		_ = l.Close() // the server may have closed it
	}
	r.serving.Wait()
}

// withdraw removes the entries that are still the service's own.
func (r *registrar) withdraw() error {
	ctx, cancel := context.WithTimeout(context.Background(), rpcbindTimeout)
	defer cancel()
	held, err := r.HostRpcbind.List(ctx)
	if err != nil {
		return err
	}
	wanted := r.mappings()
	return r.HostRpcbind.Withdraw(ctx, slices.DeleteFunc(held, func(m rpcbind.Mapping) bool { return !slices.Contains(wanted, m) }))
}
