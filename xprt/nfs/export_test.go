package nfs

// MemoryInUse returns the bytes that count against Config.Memory.
func (fsys *FS) MemoryInUse() int64 { return fsys.ahead.used.Load() + fsys.behind.used.Load() }
