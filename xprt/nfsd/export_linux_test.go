package nfsd

// FindByName makes a Dir find files as it does without privilege, and keep only so
// many open, and so many places.
func (d *Dir) FindByName(nodes, places int) {
	local := d.Backend.(*localDir)
	local.finder.byKernel, local.finder.wholeFS = false, false
	local.finder.places.limit, local.nodes.limit = places, nodes
}

// KeepOpen sets how many idle files a Dir keeps open.
func (d *Dir) KeepOpen(nodes int) { d.Backend.(*localDir).nodes.limit = nodes }

// SignHandle returns the handle that has body, in the export whose root's handle has rootBody.
func SignHandle(key, rootBody, body []byte) Handle {
	var m handleMaker
	m.setKey(key)
	m.root = rootBody
	return m.sign(body)
}

// LockRoom returns how many locks the server has memory for.
func (s *Server) LockRoom() (n int) {
	s.state.mu.Lock()
	defer s.state.mu.Unlock()
	for _, f := range s.state.files {
		n += cap(f.locks)
	}
	return n
}

// Commits returns how many calls are syncing a file, or waiting to.
func (s *Server) Commits() (n int) {
	s.syncers.mu.Lock()
	defer s.syncers.mu.Unlock()
	for _, file := range s.syncers.files {
		n += file.users
	}
	return n
}
