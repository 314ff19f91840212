//go:build !race

// Package race tells whether the race detector, which allocates and is slow,
// is on.
package race

// Enabled says that the race detector is on.
const Enabled = false
