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
	path   string // is empty if there is no file
	server string // names the server to its clients, who reclaim only if it is the same
	grace  time.Duration

	saving sync.Mutex // comes before mu
	closed bool       // is guarded by saving

	mu             sync.Mutex
	keys           map[rosterKey]bool
	version, saves uint64 // of keys, and of what the file has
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

const rosterVersion = 1

func loadRoster(dir string, lease time.Duration) (*roster, error) {
	r := &roster{server: rand.Text(), grace: lease, keys: make(map[rosterKey]bool)}
	if dir == "" {
		return r, nil
	}
	r.path = filepath.Join(dir, "clients.json")
	data, err := os.ReadFile(r.path)
	if errors.Is(err, fs.ErrNotExist) {
		// It is saved now, so that a directory that cannot be written is found at the start.
		r.version++
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return nil, err
		}
		return r, r.save()
	} else if err != nil {
		return nil, err
	}
	var stored rosterFile
	switch err := json.Unmarshal(data, &stored); {
	case err == nil && stored.Version > rosterVersion:
		return nil, fmt.Errorf("%s is of version %d, from a later release; remove it, and clients will lose their locks", r.path, stored.Version)
	case err != nil, stored.Version != rosterVersion, stored.Server == "", stored.Lease > 3600:
		return nil, fmt.Errorf("%s is damaged; remove it, and clients will lose their locks", r.path)
	}
	r.server = stored.Server
	for _, key := range stored.Clients {
		r.keys[key] = true
	}
	if len(r.keys) > 0 {
		r.grace = max(lease, time.Duration(stored.Lease)*time.Second)
	}
	if stored.Lease != int(r.grace/time.Second) {
		r.version++
	}
	return r, r.save()
}

func (r *roster) members() map[rosterKey]bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return maps.Clone(r.keys)
}

func (r *roster) add(key rosterKey) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.keys[key] {
		r.keys[key] = true
		r.version++
	}
}

func (r *roster) remove(key rosterKey) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.keys[key] {
		delete(r.keys, key)
		r.version++
	}
}

// saved reports whether the file has every change so far.
func (r *roster) saved() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.saves == r.version || r.path == ""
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
		err = replaceFile(r.path, append(data, '\n'))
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
	r.closed = true
}

// replaceFile writes a private file so that a crash leaves either the old one or the new.
func replaceFile(path string, data []byte) error {
	f, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	if err := errors.Join(err, f.Sync(), f.Close()); err != nil {
		return err
	}
	if err := os.Rename(f.Name(), path); err != nil {
		return err
	}
	return syncDir(filepath.Dir(path))
}

func syncDir(path string) error {
	if runtime.GOOS == "windows" { // It cannot sync a directory.
		return nil
	}
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
