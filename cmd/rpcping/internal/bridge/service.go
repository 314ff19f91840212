package bridge

import (
	"context"
	"log/slog"
	"os"
	"os/signal"
	"sync"
	"syscall"

	"github.com/coreos/go-systemd/v22/daemon"
)

// reloadOnHangup reads the allow-list's file again at each SIGHUP, until stop is
// called. With no file SIGHUP ends the process, as a closed terminal should,
// except under systemd, whose 'reload' sends it.
func reloadOnHangup(allow *AllowList, log *slog.Logger) (stop func()) {
	if allow.File == "" && os.Getenv("NOTIFY_SOCKET") == "" {
		return func() {}
	}
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	var reloading sync.WaitGroup
	reloading.Go(func() {
		for range hangups {
			if allow.File == "" {
				log.Info("there is no --allow-file to read again")
			} else if n, err := allow.Load(); err != nil {
				log.Warn("the allow-list stays as it was", "error", err.Error())
			} else {
				log.Info("the allow-list was read again", "file", allow.File, "entries", n)
			}
		}
	})
	return func() {
		signal.Stop(hangups)
		close(hangups)
		reloading.Wait()
	}
}

// tellSystemd says that the service is ready, and that it is stopping when ctx
// ends or stop is called. It does nothing unless systemd has asked to be told.
func tellSystemd(ctx context.Context, log *slog.Logger) (stop func()) {
	tell := func(state string) {
		if _, err := daemon.SdNotify(false, state); err != nil {
			log.Warn("cannot notify systemd", "state", state, "error", err.Error())
		}
	}
	tell(daemon.SdNotifyReady)
	stopping := sync.OnceFunc(func() { tell(daemon.SdNotifyStopping) })
	unbind := context.AfterFunc(ctx, stopping)
	return func() {
		unbind()
		stopping()
	}
}
