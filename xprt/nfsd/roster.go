package nfsd

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"time"
)

// A roster is the clients that may reclaim their opens and locks after a restart
// (RFC 8881, section 8.4.3). It is kept in a file, which is replaced as a whole.
type roster struct {
	dir    *os.Root // is nil if there is no file
	server string   // names the server to its clients, who reclaim only if it is the same
	grace  time.Duration

	saving sync.Mutex // comes before mu
	closed bool       // is guarded by saving

	mu             sync.Mutex
	keys           map[rosterKey]uint64 // with the version that added each
	version, saves uint64               // of keys, and of what the file has
	removed        uint64               // the last version to remove a client that could otherwise reclaim
}

// A rosterKey stands for a client's owner and principal.
type rosterKey string

func rosterKeyOf(owner string, who principal) rosterKey {
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %x %x", who.uid, who.name, owner))
	return rosterKey(fmt.Sprintf("%x", sum[:16]))
}

// rosterFile is the format of the file, in JSON.
type rosterFile struct {
	Version int         `json:"version"`
	Server  string      `json:"server"`
	Lease   int         `json:"lease"` // seconds that the clients may wait before they notice a restart
	Clients []rosterKey `json:"clients"`
}

const (
	rosterName    = "clients.json"
	rosterVersion = 1
)

func loadRoster(dir string, lease time.Duration) (*roster, error) {
	r := &roster{server: rand.Text(), grace: lease, keys: make(map[rosterKey]uint64)}
	if dir == "" {
		return r, nil
	}
	err := os.MkdirAll(dir, 0o700)
	if err == nil {
		r.dir, err = os.OpenRoot(dir)
	}
	if err == nil {
		err = r.read(lease)
	}
	if err == nil {
		// A new file is saved now, so that a directory that cannot be written is found at the start.
		err = r.save()
	}
	if err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

func (r *roster) read(lease time.Duration) error {
	data, err := r.dir.ReadFile(rosterName)
	if errors.Is(err, fs.ErrNotExist) {
		r.version++
		return nil
	} else if err != nil {
		return err
	}
	path := filepath.Join(r.dir.Name(), rosterName)
	var stored rosterFile
	switch err := json.Unmarshal(data, &stored); {
	case err == nil && stored.Version > rosterVersion:
		return fmt.Errorf("%s is of version %d, from a later release; remove it, and clients will lose their locks", path, stored.Version)
	case err != nil, stored.Version != rosterVersion, stored.Server == "", stored.Lease > 3600:
		return fmt.Errorf("%s is damaged; remove it, and clients will lose their locks", path)
	}
	r.server = stored.Server
	for _, key := range stored.Clients {
		r.keys[key] = 0
	}
	if len(r.keys) > 0 {
		r.grace = max(lease, time.Duration(stored.Lease)*time.Second)
	}
	if stored.Lease != int(r.grace/time.Second) {
		r.version++
	}
	return nil
}

func (r *roster) members() map[rosterKey]bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	members := make(map[rosterKey]bool)
	for key := range r.keys {
		members[key] = true
	}
	return members
}

// add adds a client, and reports whether the file already has it and lacks all that
// must not reclaim. No other change matters, so a full disk keeps out only new clients.
func (r *roster) add(key rosterKey) (saved bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, found := r.keys[key]; !found {
		r.version++
		r.keys[key] = r.version
	}
	return r.saves >= max(r.keys[key], r.removed) || r.dir == nil
}

// remove removes a client. If it has lost anything, which it might try to reclaim, nothing
// is granted to others until the file says so.
func (r *roster) remove(key rosterKey, lost bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	added, found := r.keys[key]
	if !found {
		return
	}
	delete(r.keys, key)
	if r.version++; lost && added <= r.saves { // Otherwise it has been granted nothing that it could reclaim.
		r.removed = r.version
	}
}

// saved reports whether the file has every change so far.
func (r *roster) saved() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.saves == r.version || r.dir == nil
}

// save brings the file up to date. One write serves all who wait for it.
func (r *roster) save() error {
	r.saving.Lock()
	defer r.saving.Unlock()
	switch {
	case r.saved():
		return nil
	case r.closed:
		return fs.ErrClosed
	}
	r.mu.Lock()
	version := r.version
	stored := rosterFile{rosterVersion, r.server, int(r.grace / time.Second), slices.Sorted(maps.Keys(r.keys))}
	r.mu.Unlock()

	data, err := json.Marshal(stored)
	if err == nil {
		err = replaceFile(r.dir, rosterName, append(data, '\n'))
	}
	if err == nil {
		r.mu.Lock()
		r.saves = version
		r.mu.Unlock()
	}
	return err
}

// close leaves the file to the next server.
func (r *roster) close() {
	r.saving.Lock()
	defer r.saving.Unlock()
	if r.closed = true; r.dir != nil {
		_ = r.dir.Close() // Each file has been synced.
	}
}

// replaceFile writes a private file so that a crash leaves either the old one or the new.
// It never writes to a file that is there, which could be a link to any other.
func replaceFile(dir *os.Root, name string, data []byte) error {
	temp := name + ".new"
	_ = dir.Remove(temp) // If it is still there, the next step says so.
	f, err := dir.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	if err := errors.Join(err, f.Sync(), f.Close()); err != nil {
		return err
	}
	if err := dir.Rename(temp, name); err != nil || runtime.GOOS == "windows" { // Windows cannot sync a directory.
		return err
	}
	return syncAndClose(dir.Open("."))
}

func syncAndClose(f *os.File, err error) error {
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}
