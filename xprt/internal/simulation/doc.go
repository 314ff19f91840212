// Package simulation holds only tests. They run clients, servers and gateways through
// seeded faults on a simulated clock: odd seeds on roce over a simulated network, and even
// ones on memlink or on pipes that stand for TCP. Package faulty wraps the provider, makes
// any step fail, and keeps a ledger of the memory that the peer may still touch.
//
// Four seeds in five check safety. Every call must end once, promptly if it is cancelled, with
// the right bytes or an error that the scenario explains. No buffer may be within the peer's
// reach when its call returns, and credits, MRs, memory, spans and goroutines must all come back.
//
// The fifth checks liveness: whatever stuck calls, cuts and misbehaving clients do, a healthy
// call must end within 20 s. Where nothing goes wrong, no connection may be lost.
//
// A replay of a seed has the same scenario, but Go may schedule it differently, so give it a -count.
package simulation
