package cli

import (
	"cmp"
	"context"
	"errors"
	"net"
	"strconv"
	"strings"
)

func (e *Env) declareMetrics(fs *Flags) {
	fs.Func("metrics", "serve /metrics, /healthz, /trace and a status page by HTTP on `ADDR`, such as :9464; no host means loopback", func(s string) error {
		if !strings.Contains(s, ":") {
			s = ":" + s
		}
		host, port, err := net.SplitHostPort(s)
		if err == nil {
			_, err = strconv.ParseUint(port, 10, 16)
		}
		if err != nil {
			return errors.New("it must be HOST:PORT or :PORT, such as :9464")
		}
		e.MetricsAddr = net.JoinHostPort(cmp.Or(host, "127.0.0.1"), port)
		return nil
	})
}

// AnnounceMetrics prints where --metrics is served, if it was given, and makes
// /healthz ask health from now on. A nil health always passes.
func (e *Env) AnnounceMetrics(health func(context.Context) error) {
	if status := e.Tracing.Status; status != nil {
		status.SetHealth(health)
		e.Printf("metrics and status on %s\n", status.URL())
	}
}
