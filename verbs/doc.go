// Package verbs is the contract between RDMA users and RDMA providers: work
// requests, completions and their IDs, memory regions, queue pairs and
// connection set-up. It follows the Linux kernel's verbs, except that local
// buffers are plain byte slices with no local key.
//
// # Set-up
//
// Set-up takes two steps on both sides, so that Receives can be posted before
// the connection opens. The active side calls [Provider.Resolve], the passive
// side [Listener.Accept] and [ConnRequest.Open]. Both then post Receives and
// call [QP.Connect].
//
// # Completions
//
// Each of a queue pair's two queues completes in order. A send request that
// succeeds is silent unless it is [Signaled]; a later completion implies it.
// An error moves the queue pair to its error state, in which every outstanding
// request, signalled or not, completes exactly once with an error status.
// Requests posted in that state are accepted and flushed. A flushed request
// may have run.
//
// Completion handlers of one queue pair run one at a time, on a goroutine of
// the provider, and never inside a call to PostSend, PostRecv, Flush or
// Disconnect. The provider holds no lock while they run. They may post. They
// must not block, and so must not call [QP.Close]. One that calls
// [runtime.Goexit] may end the connection.
//
// # Ownership
//
// Posting copies the request and its list of buffers, which the caller may
// reuse at once. The bytes of the buffers belong to the provider until the
// request completes, or until Close returns.
//
// The interfaces here do not grow. Later abilities are asked for by fields of
// [QPConfig] and of work requests, and granted by fields of [Caps]. So a type
// that wraps a queue pair and forwards its methods keeps them all.
package verbs
