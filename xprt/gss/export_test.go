package gss

// SkipTo makes seq the client's next sequence number.
func (c *Client) SkipTo(seq uint32) { c.sessions.current.next.Store(seq) }

// Contexts counts the server's contexts.
func (s *Server) Contexts() int {
	s.contexts.mu.RLock()
	defer s.contexts.mu.RUnlock()
	return len(s.contexts.entries)
}

// Window is the server's.
const Window = window

// NewWindow returns the check of a new context's sequence numbers.
func NewWindow() (admit func(seq uint32) bool) { return new(replayWindow).admit }
