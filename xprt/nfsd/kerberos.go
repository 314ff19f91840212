package nfsd

import (
	"encoding/binary"
	"errors"
	"log/slog"
	"os/user"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
	proto "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// A User is whom a Kerberos principal acts as.
type User struct {
	UID, GID uint32
	Groups   []uint32 // the other groups
}

// systemUser is the default of [Config.UserOf].
func systemUser(caller gss.Caller) (*User, error) {
	if caller.Local == "" {
		return nil, nil
	}
	account, err := user.Lookup(caller.Local)
	if _, unknown := errors.AsType[user.UnknownUserError](err); unknown {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	groups, err := account.GroupIds()
	u := &User{UID: numberOf(account.Uid), GID: numberOf(account.Gid)}
	for _, group := range groups {
		u.Groups = append(u.Groups, numberOf(group))
	}
	return u, err
}

// numberOf returns noID for what is no number, as on Windows.
func numberOf(s string) uint32 {
	id, err := strconv.ParseUint(s, 10, 32)
	if err != nil {
		return noID
	}
	return uint32(id)
}

// idNamed returns the ID of an owner or a group such as alice@example.com, or noID.
// Linux sends those in place of numbers when it uses Kerberos.
func idNamed(name string, isGroup bool) uint32 {
	name, _, _ = strings.Cut(name, "@")
	if isGroup {
		if group, err := user.LookupGroup(name); err == nil {
			return numberOf(group.Gid)
		}
	} else if account, err := user.Lookup(name); err == nil {
		return numberOf(account.Uid)
	}
	return noID
}

const (
	userLife = time.Minute
	maxUsers = 1 << 16
)

// users remembers what [Config.UserOf] has said.
type users struct {
	mu    sync.RWMutex
	known map[gss.Caller]knownUser
}

type knownUser struct {
	user  *User
	until time.Time
}

// userOf returns a caller's user, or nil for nobody.
func (s *Server) userOf(caller gss.Caller) (*User, error) {
	now := time.Now()
	s.users.mu.RLock()
	known := s.users.known[caller]
	s.users.mu.RUnlock()
	if now.Before(known.until) {
		return known.user, nil
	}
	u, err := s.cfg.UserOf(caller)
	if err != nil {
		s.log.Log(slog.LevelError, "a principal's user cannot be found", slog.String("principal", caller.Principal), slog.Any("cause", err))
		return nil, err
	}
	if u == nil && known.until.IsZero() {
		s.log.Log(slog.LevelInfo, "a principal has no user, and acts as nobody", slog.String("principal", caller.Principal))
	}
	s.users.mu.Lock()
	defer s.users.mu.Unlock()
	if s.users.known == nil || len(s.users.known) >= maxUsers {
		s.users.known = map[gss.Caller]knownUser{}
	}
	s.users.known[caller] = knownUser{u, now.Add(userLife)}
	return u, nil
}

// authenticateKerberos is authenticate for a server that has Kerberos.
//
// A caller with too weak a service, or none, may only learn what it needs. For that
// it may use MOUNT, or a session and SECINFO, as nobody unless it has proved otherwise.
func (c *call) authenticateKerberos(header *rpcmsg.Call) (authStat uint32) {
	caller, proved := gss.CallerOf(c.ctx)
	c.weak = caller.Service < c.s.cfg.Security
	if c.weak && header.Program == proto.ProgramNFS && header.Version == 3 {
		return rpcmsg.AuthTooWeak
	}
	if !proved {
		return 0
	}
	u, err := c.s.userOf(caller)
	if err != nil {
		return authFailed
	}
	c.caller.Principal = caller.Principal
	if u != nil {
		c.setUser(u.UID, u.GID, u.Groups)
	}
	return 0
}

// authFailed is the auth_stat for any other reason.
const authFailed = 7

// wrongSecurity reports whether a weak caller has got a current handle for anything but
// a SECINFO, which uses it up (RFC 8881, section 2.6.3.1.1).
func (c *call) wrongSecurity() bool {
	if !c.weak || c.current.handle == "" {
		return false
	}
	if c.index+1 == c.count || c.in.Left() < 4 {
		return true
	}
	next := binary.BigEndian.Uint32(c.in.Msg[c.in.Off:])
	return next != proto.OpSecInfo && next != proto.OpSecInfoNoName
}

// putSecurity appends the flavors that clients may use, the best first, as MOUNT lists
// them or else as SECINFO does.
func (c *call) putSecurity(forMount bool) {
	if c.s.cfg.Kerberos == nil {
		c.out.Words(1, rpcmsg.AuthSys)
		return
	}
	c.out.Word(uint32(gss.Privacy - c.s.cfg.Security + 1))
	for service := gss.Privacy; service >= c.s.cfg.Security; service-- {
		if forMount {
			c.out.Word(service.Flavor())
			continue
		}
		c.out.Word(rpcmsg.AuthGSS)
		c.out.String(proto.OIDKerberos)
		c.out.Words(0, uint32(service)) // the default quality of protection
	}
}
