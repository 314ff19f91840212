package nfsd_test

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	proto "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
)

const lease = 90 * time.Second

var closeCurrent = xdr(proto.OpClose, 0, proto.CurrentStateID)

func TestSlotRunsACallOnce(t *testing.T) {
	dir, _ := export(t, "file", "other")
	p := connect(t, newServer(t, dir, trusting), "c").ready()
	file := p.at("file")
	for _, ops := range [][]raw{{file, readOp(proto.StateID{}, 100)}, {putRoot, xdr(proto.OpRemove, "file")}} {
		ops = append([]raw{p.sequence(true)}, ops...)
		if first, again := p.alone(proto.OK, ops...), p.alone(proto.OK, ops...); !bytes.Equal(first.Msg[4:], again.Msg[4:]) {
			t.Errorf("a repeat gets %x, and the first got %x", again.Msg, first.Msg)
		}
	}
	p.seq--
	p.do(proto.ErrSeqFalseRetry, putRoot, xdr(proto.OpRemove, "other"))
	p.seq++
	p.do(proto.ErrSeqMisordered)
	p.seq -= 2

	file = p.at("other")
	p.do(proto.OK, file, readOp(proto.StateID{}, 100))
	p.seq--
	p.do(proto.ErrRetryUncachedRep, file, readOp(proto.StateID{}, 100))
}

func TestCallThatIsStuck(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		dir, _ := export(t, "file")
		unstick := make(chan struct{})
		b := &flaky{Backend: dir, sync: func(ctx context.Context) error {
			<-unstick
			return panics(ctx)
		}}
		srv := newServer(t, b, trusting)
		p := connect(t, srv, "stuck").ready()
		file := p.at("file")
		p.open(proto.OK, file, "o", proto.ShareBoth, proto.ShareWrite)
		commit := []raw{p.sequence(true), file, commitOp}
		go p.sendAndForget(context.Background(), p.compoundMessage(commit...))
		time.Sleep(3 * lease)

		// Its slot and its lease are kept, and others are served.
		p.alone(proto.ErrDelay, commit...)
		p.alone(proto.ErrDelay, xdr(proto.OpDestroySession, p.session))
		connect(t, srv, "other").ready().open(proto.ErrShareDenied, file, "o", proto.ShareWrite, 0)
		close(unstick)
		synctest.Wait()
		p.alone(proto.ErrRetryUncachedRep, commit...)
		p.do(proto.OK)
	})
}

func TestSessionLimits(t *testing.T) {
	dir, path := export(t, "file")
	must(t, os.Truncate(path+"/file", 1000))
	p := connect(t, newServer(t, dir, trusting), "c").ready()
	file := p.at("file")
	p.createSession(proto.OK, proto.Channel{MaxRequest: 400, MaxResponse: 400, MaxCached: 10, MaxOps: 3, Slots: 1})
	p.alone(proto.ErrRepTooBigToCache, p.sequence(true))
	p.seq--
	p.do(proto.ErrTooManyOps, putRoot, putRoot, putRoot)
	p.seq--
	p.do(proto.ErrReqTooBig, file, writeOp(proto.StateID{}, 0, strings.Repeat("x", 400)))
	p.seq--
	p.do(proto.ErrRepTooBig, file, readOp(proto.StateID{}, 400))

	// A change whose result could not be kept is not made.
	p.createSession(proto.OK, proto.Channel{MaxRequest: 400, MaxResponse: 400, MaxCached: 110, MaxOps: 3, Slots: 1})
	p.alone(proto.ErrRepTooBigToCache, p.sequence(true), putRoot, xdr(proto.OpRemove, "file"))
	must(t, errorOf(os.Stat(path+"/file")))
	for range 5 {
		p.createSession(proto.OK, roomy)
	}
	p.createSession(proto.ErrNoSpace, roomy)
}

func TestBounds(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		dir, path := export(t, "file")
		srv := newServer(t, dir, &nfsd.Config{NoRootSquash: true, MaxClients: 2, MaxOpens: 8, MaxLocks: 8})
		p, other := connect(t, srv, "greedy").ready(), connect(t, srv, "other").ready()
		file := p.at("file")
		p.open(proto.OK, file, "1", proto.ShareBoth, 0)
		open := p.open(proto.OK, file, "2", proto.ShareBoth, 0)
		p.open(proto.ErrNoSpace, file, "3", proto.ShareBoth, 0)
		p.do(proto.ErrNoSpace, putRoot, xdr(proto.OpOpen, 0, proto.ShareBoth, 0, p.id, "3", proto.OpenCreate, 0, 0, "", proto.ClaimNull, "new"))
		wantError(t, "the file of a refused OPEN", errorOf(os.Stat(path+"/new")), os.ErrNotExist)
		other.open(proto.OK, file, "1", proto.ShareBoth, 0)

		p.do(proto.OK, file, lockOp(proto.LockRead, false, 0, 1, open, "l"))
		p.do(proto.OK, file, lockOp(proto.LockRead, false, 5, 1, open, "l"))
		p.do(proto.ErrNoSpace, file, lockOp(proto.LockRead, false, 9, 1, open, "l"))
		p.do(proto.OK, file, lockOp(proto.LockRead, false, 1, 4, open, "l")) // That joins the two.
		p.do(proto.OK, file, lockOp(proto.LockRead, false, 9, 1, open, "l"))
		p.do(proto.OK, file, xdr(proto.OpClose, 0, open))
		p.do(proto.OK, file, lockOp(proto.LockRead, false, 0, 1, p.open(proto.OK, file, "3", proto.ShareBoth, 0), "l"))

		late := &peer{t: t, srv: srv, name: "late"}
		late.exchangeID(proto.ErrDelay)
		time.Sleep(lease)
		other.do(proto.OK)
		time.Sleep(time.Second)
		late.exchangeID(proto.OK)
		other.do(proto.OK)
		p.do(proto.ErrBadSession)
	})
}

func TestShareReservations(t *testing.T) {
	dir, path := export(t, "file", "other")
	srv := newServer(t, dir, trusting)
	a, b := connect(t, srv, "a").ready(), connect(t, srv, "b").ready()
	file := a.at("file")
	first := a.open(proto.OK, file, "o", proto.ShareRead, 0)
	open := a.open(proto.OK, file, "o", proto.ShareRead, proto.ShareWrite)
	a.do(proto.ErrOldStateID, file, readOp(first, 1))
	a.do(proto.ErrOpenMode, file, writeOp(open, 0, "x"))
	a.do(proto.ErrBadStateID, a.at("other"), readOp(open, 1))
	b.do(proto.ErrBadStateID, file, readOp(open, 1))
	b.do(proto.ErrLocked, file, writeOp(proto.StateID{}, 0, "x"))
	b.open(proto.ErrShareDenied, file, "o", proto.ShareRead, proto.ShareRead)
	truncate := xdr(proto.OpOpen, 0, proto.ShareRead, 0, b.id, "o", proto.OpenCreate, proto.CreateUnchecked,
		proto.BitmapOf(proto.AttrSize), []byte(xdr(uint64(0))), proto.ClaimNull, "file")
	b.do(proto.ErrShareDenied, putRoot, truncate)

	// An open file outlasts its name.
	must(t, os.Remove(path+"/file"))
	if d := a.do(proto.OK, file, readOp(open, 9)); !d.Bool() || d.String(9) != "file" {
		t.Errorf("the file reads as %q", d.Msg)
	}
	a.do(proto.OK, file, xdr(proto.OpOpenDowngrade, open, 0, proto.ShareRead, 0))
	b.do(proto.OK, file, writeOp(proto.StateID{}, 0, "x"))
	a.do(proto.OK, file, xdr(proto.OpClose, 0, proto.StateID{Other: open.Other}))
	b.do(proto.ErrStale, file, readOp(proto.StateID{}, 1))
}

// TestLocksAgainstAModel compares random locks with a table of who has each byte.
func TestLocksAgainstAModel(t *testing.T) {
	const size = 24 // The last byte stands for all the rest.
	dir, _ := export(t, "file")
	srv, random := newServer(t, dir, trusting), rand.New(rand.NewPCG(1, 2))
	clients := []*peer{connect(t, srv, "a").ready(), connect(t, srv, "b").ready()}
	file := clients[0].at("file")
	var opens, locks [4]proto.StateID
	var model [4][size]int // 0, LockRead or LockWrite
	for i := range opens {
		opens[i] = clients[i/2].open(proto.OK, file, fmt.Sprint(i%2), proto.ShareBoth, 0)
	}
	for range 3000 {
		i, kind, first := random.IntN(4), random.IntN(3), random.IntN(size)
		p, owner, end := clients[i/2], fmt.Sprint(i%2), min(first+1+random.IntN(8), size)
		length, want := uint64(end-first), uint32(proto.OK)
		if end == size {
			length = proto.LockToEnd
		}
		for other := range model {
			if held := slices.Max(model[other][first:end]); other != i && min(held, kind) > 0 && max(held, kind) == proto.LockWrite {
				want = proto.ErrDenied
			}
		}
		switch {
		case kind == 0 && locks[i] == proto.StateID{}:
		case kind == 0:
			locks[i] = p.do(proto.OK, file, xdr(proto.OpLockU, proto.LockRead, 0, locks[i], uint64(first), length)).StateID()
		default:
			p.do(want, file, xdr(proto.OpLockT, kind, uint64(first), length, p.id, owner))
			if id := p.do(want, file, lockOp(kind, false, uint64(first), length, opens[i], owner)).StateID(); want == proto.OK {
				locks[i] = id
			}
		}
		for b := first; b < end && want == proto.OK; b++ {
			model[i][b] = kind
		}
	}
}

func TestLeaseGivesWayOnlyWhenNeeded(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		dir, _ := export(t, "file")
		srv := newServer(t, dir, trusting)
		silent := connect(t, srv, "silent").ready()
		file := silent.at("file")
		lock := func(p *peer, want uint32) {
			t.Helper()
			p.do(want, file, lockOp(proto.LockWrite, false, 0, 1, p.open(proto.OK, file, "o", proto.ShareBoth, 0), "l"))
		}
		lock(silent, proto.OK)
		time.Sleep(10 * lease)
		silent.do(proto.OK)
		other := connect(t, srv, "other").ready()
		time.Sleep(lease)
		lock(other, proto.ErrDenied)
		time.Sleep(time.Second)
		lock(other, proto.OK)
		silent.do(proto.ErrBadSession)

		// After a restart it must not get back what another has had since.
		must(t, srv.Close())
		srv = newServer(t, dir, trusting)
		connect(t, srv, "silent").reclaim(proto.ErrReclaimBad, file)
		other = connect(t, srv, "other")
		other.reclaim(proto.OK, file)
		time.Sleep(2 * time.Hour)
		other.do(proto.ErrBadSession)
	})
}

func TestGrace(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		dir, _ := export(t, "file")
		var srv *nfsd.Server
		restart := func() {
			if srv != nil {
				must(t, srv.Close())
			}
			srv = newServer(t, dir, trusting)
		}
		restart()
		a := connect(t, srv, "a").ready()
		file := a.at("file")
		a.open(proto.OK, file, "o", proto.ShareBoth, 0) // A first start has no grace time.
		connect(t, srv, "b").ready().open(proto.OK, file, "o", proto.ShareBoth, 0)

		// It ends as soon as all are back.
		restart()
		c := connect(t, srv, "c").ready()
		a = connect(t, srv, "a")
		a.do(proto.OK, file, lockOp(proto.LockWrite, true, 0, 1, a.reclaim(proto.OK, file), "l"))
		a.ready().reclaim(proto.ErrNoGrace, file)
		c.open(proto.ErrGrace, file, "o", proto.ShareBoth, 0)
		c.do(proto.ErrGrace, file, writeOp(proto.StateID{}, 0, "x"))
		connect(t, srv, "b").ready()
		open := c.open(proto.OK, file, "o", proto.ShareBoth, 0)
		c.do(proto.ErrDenied, file, lockOp(proto.LockRead, false, 0, 1, open, "l"))

		// One that has unmounted is not waited for, and one that has missed it loses its right.
		c.do(proto.OK, file, xdr(proto.OpClose, 0, open))
		c.alone(proto.OK, xdr(proto.OpDestroySession, c.session))
		c.alone(proto.OK, xdr(proto.OpDestroyClientID, c.id))
		restart()
		a = connect(t, srv, "a").ready()
		connect(t, srv, "c").reclaim(proto.ErrReclaimBad, file)
		time.Sleep(lease - time.Second)
		a.open(proto.ErrGrace, file, "o", proto.ShareBoth, 0)
		time.Sleep(2 * time.Second)
		a.open(proto.OK, file, "o", proto.ShareBoth, 0)
		restart()
		connect(t, srv, "b").reclaim(proto.ErrReclaimBad, file)
	})
}

// TestStoredClients holds the format of the list of clients.
func TestStoredClients(t *testing.T) {
	dir, _ := export(t, "file")
	name := dir.Info().StateDir + "/clients.json"
	const stored = `{"version":1,"server":"SERVER","lease":90,"clients":["5b38eb946c71a8129798a32422269f6c"]}` + "\n"
	must(t, os.WriteFile(name, []byte(stored), 0o600))
	srv := newServer(t, dir, trusting)
	p := connect(t, srv, "client")
	p.reclaim(proto.OK, p.at("file"))
	p.alone(proto.OK, xdr(proto.OpDestroySession, p.session))
	must(t, srv.Close())
	if got, _ := os.ReadFile(name); string(got) != stored {
		t.Errorf("the file is now %s", got)
	}
	for content, want := range map[string]string{`{"version":2}`: "later release", stored[:40]: "damaged"} {
		must(t, os.WriteFile(name, []byte(content), 0o600))
		if _, err := nfsd.New(dir, nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gives %v", content, err)
		}
	}
}

func TestNoOpenUnlessTheClientIsOnDisk(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		dir, _ := export(t, "file")
		srv := newServer(t, dir, trusting)
		known, p := connect(t, srv, "known").ready(), connect(t, srv, "new").ready()
		file, blocker := p.at("file"), dir.Info().StateDir+"/clients.json.new"
		known.open(proto.OK, file, "o", proto.ShareRead, proto.ShareWrite)
		must(t, os.MkdirAll(blocker+"/full", 0o700))
		p.open(proto.ErrServerFault, file, "o", proto.ShareRead, 0)

		// Neither its coming nor its going stops a client that is on the disk.
		known.open(proto.OK, file, "2", proto.ShareRead, 0)
		time.Sleep(4 * lease)
		p.do(proto.ErrBadSession)
		known.open(proto.OK, file, "3", proto.ShareRead, 0)

		must(t, os.RemoveAll(blocker))
		p = connect(t, srv, "new").ready()
		p.do(proto.OK, file, p.openOp("o", proto.ShareRead, 0), closeCurrent)

		// A client that has lost an open must be off the disk before another gets that.
		must(t, os.MkdirAll(blocker+"/full", 0o700))
		time.Sleep(lease + time.Second)
		p.open(proto.ErrServerFault, file, "o", proto.ShareWrite, 0)
	})
}

func TestExpiredClientsGiveUpTheirShareOfALimit(t *testing.T) {
	for setting, cfg := range map[string]nfsd.Config{"MaxOpens": {MaxOpens: 8}, "MaxLocks": {MaxLocks: 8}} {
		t.Run(setting, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				dir, _ := export(t, "file")
				srv := newServer(t, dir, &cfg)
				live := connect(t, srv, "live").ready()
				file := live.at("file")
				use := func(p *peer, want uint32) {
					t.Helper()
					p.do(want, file, p.openOp("o", proto.ShareRead, 0), lockOp(proto.LockRead, false, 0, 9, proto.CurrentStateID, "l"))
				}
				var silent []*peer
				for i := range 8 {
					silent = append(silent, connect(t, srv, fmt.Sprint(i)).ready())
					use(silent[i], proto.OK)
					time.Sleep(time.Second)
				}
				use(live, proto.ErrNoSpace)
				time.Sleep(lease)
				use(live, proto.OK)
				silent[0].do(proto.ErrBadSession)
				silent[1].do(proto.OK)
			})
		})
	}
}

func TestGraceWaitsForAClientThatIsReclaiming(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		dir, _ := export(t, "file")
		p := connect(t, newServer(t, dir, trusting), "late").ready()
		file := p.at("file")
		p.open(proto.OK, file, "o", proto.ShareBoth, 0)
		must(t, p.srv.Close())
		p = connect(t, newServer(t, dir, trusting), "late")
		time.Sleep(lease - time.Second)
		for range lease / time.Second {
			p.reclaim(proto.OK, file)
			time.Sleep(time.Second)
		}
		time.Sleep(2 * time.Second)
		p.reclaim(proto.ErrNoGrace, file)
	})
}

func TestFreedLocksTakeNoMemory(t *testing.T) {
	dir, _ := export(t, "file")
	p := connect(t, newServer(t, dir, trusting), "c").ready()
	file := p.at("file")
	p.open(proto.OK, file, "stays open", proto.ShareBoth, 0)
	open := p.open(proto.OK, file, "o", proto.ShareBoth, 0)
	for _, byClose := range []bool{false, true} {
		var id proto.StateID
		for i := range uint64(200) {
			id = p.do(proto.OK, file, lockOp(proto.LockRead, false, 2*i, 1, open, "l")).StateID()
		}
		free := xdr(proto.OpLockU, proto.LockRead, 0, id, uint64(0), uint64(proto.LockToEnd))
		if byClose {
			free = xdr(proto.OpClose, 0, open)
		}
		if p.do(proto.OK, file, free); p.srv.LockRoom() > 8 {
			t.Errorf("there is room for %d locks where none is left", p.srv.LockRoom())
		}
	}
}

// A replacer runs a function just before a file is held.
type replacer struct {
	nfsd.Backend
	replace func()
}

func (r *replacer) Hold(h nfsd.Handle) func() {
	r.replace()
	return r.Backend.Hold(h)
}

func TestOpenOfANameThatIsBeingReplaced(t *testing.T) {
	dir, _ := export(t, "file", "new")
	replace := sync.OnceFunc(func() { must(t, dir.Rename(t.Context(), root, dir.Info().Root, "new", dir.Info().Root, "file")) })
	p := connect(t, newServer(t, &replacer{dir, replace}, trusting), "c").ready()
	id := p.do(proto.OK, putRoot, xdr(proto.OpOpen, 0, proto.ShareRead, 0, p.id, "o", proto.OpenNoCreate, proto.ClaimNull, "file")).StateID()
	file := p.at("file")
	p.do(proto.OK, putRoot, xdr(proto.OpRemove, "file"))
	d := p.do(proto.OK, file, readOp(id, 9))
	if eof, data := d.Word(), d.Opaque(9); eof == 0 || string(data) != "new" {
		t.Errorf("read %q", data)
	}
}

// git writes files that it has made 0444. Without root, they are the server's own.
func TestReclaimInSpiteOfTheMode(t *testing.T) {
	dir, path := export(t)
	restart := func() *peer {
		p := connect(t, newServer(t, dir, nil), "c")
		p.cred.UID, p.cred.GID = 1000, 1000
		return p
	}
	p := restart().ready()
	p.do(proto.OK, putRoot, xdr(proto.OpOpen, 0, proto.ShareBoth, 0, p.id, "o", proto.OpenCreate, proto.CreateGuarded,
		proto.BitmapOf(proto.AttrMode), []byte(xdr(0o444)), proto.ClaimNull, "pack"))
	file := p.at("pack")
	must(t, p.srv.Close())
	p = restart()
	p.reclaim(proto.OK, file)
	if p.cred.UID++; os.Geteuid() == 0 {
		p.reclaim(proto.ErrAccess, file)
		must(t, os.Chmod(path+"/pack", 0o622))
		p.reclaim(proto.ErrAccess, file)
	}
}
