package observe

import (
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
)

const (
	// maxMethods bounds the names that spans and metrics can have, and apart from
	// that the procedures with no name that are remembered.
	maxMethods = 1024

	// other is the semantic conventions' name for a value that is not known.
	other = "_OTHER"
)

// A methodKey is what tells one kind of call from another.
type methodKey struct {
	rpcmsg.Method
	operation string
	served    bool
}

// A method holds what is worked out once for each kind of call.
type method struct {
	flight.Method
	id    rpcmsg.Method
	isNFS bool
	slot  uint32 // for small caches

	// measuredAs is the method itself, or the one that stands for all with no name.
	measuredAs *method
}

type methods struct {
	// recent spares most calls the lock and the map.
	recent [64]atomic.Pointer[method]

	mu             sync.Mutex
	known          map[methodKey]*method
	named, unnamed int              // how many of each are known
	others         map[bool]*method // by Served
}

// method returns the kind of a call. It runs the application's functions that
// name calls, so no lock may be held.
func (o *Observer) method(call []byte, served bool) *method {
	id, operation := rpcmsg.MethodOf(call), ""
	slot := id.Procedure + id.Program
	if o.settings.OperationName != nil {
		if operation = o.operationName(call); operation != "" {
			slot += uint32(len(operation)) + 3*uint32(operation[0])
		}
	}
	recent := &o.methods.recent[slot%uint32(len(o.methods.recent))]
	m := recent.Load()
	if m != nil && m.id == id && m.Served == served && sameText(m.Operation, operation) {
		return m
	}
	m = o.findMethod(methodKey{id, operation, served}, slot)
	recent.Store(m)
	return m
}

// sameText is a == b, but quicker for the usual, empty texts.
func sameText(a, b string) bool { return len(a)+len(b) == 0 || a == b }

func (o *Observer) findMethod(key methodKey, slot uint32) *method {
	t := &o.methods
	t.mu.Lock()
	m := t.known[key]
	t.mu.Unlock()
	if m != nil {
		return m
	}
	m = &method{id: key.Method, isNFS: hasNFSStatus(key.Method), slot: slot, Method: flight.Method{
		Program: key.Program, Version: key.Version, Procedure: key.Procedure,
		Name: o.methodName(key.Method), Operation: key.operation, Served: key.served, Backward: key.served != o.serves,
	}}
	if m.Name == "" && !key.served { // What a peer chooses must not become a name.
		m.Name = fmt.Sprintf("%d.%d/%d", key.Program, key.Version, key.Procedure)
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.known[key] != nil:
		return t.known[key]
	case m.Name != "" && t.named < maxMethods:
		t.named++
		m.measuredAs, t.known[key] = m, m
		return m
	case t.unnamed < maxMethods:
		t.unnamed++
		t.known[key] = m
	}
	if t.others[m.Served] == nil {
		t.others[m.Served] = &method{Method: flight.Method{Name: other, Served: m.Served, Backward: m.Backward}}
	}
	m.Name, m.measuredAs = other, t.others[m.Served]
	return m
}

func (o *Observer) methodName(id rpcmsg.Method) (name string) {
	if o.settings.MethodName == nil {
		return ""
	}
	if err := contained(func() { name = o.settings.MethodName(id.Program, id.Version, id.Procedure) }); err != nil {
		o.Log(slog.LevelError, "MethodName panicked", slog.String("cause", err.Error()))
	}
	return name
}

// operationName does not use guard, since it runs for every call.
func (o *Observer) operationName(call []byte) string {
	returned := false
	defer func() {
		if !returned {
			o.logPanic("OperationName", fmt.Errorf("panic: %v\n%s", recover(), debug.Stack()))
		}
	}()
	name := o.settings.OperationName(call)
	returned = true
	return name
}
