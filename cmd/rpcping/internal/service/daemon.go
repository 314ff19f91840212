package service

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"

	"github.com/xprtrdma/xprtrdma/internal/logqueue"
)

// logFlushTime is how long the end waits for the log to be read.
const logFlushTime = 2 * time.Second

// Daemon runs the service as a command does. It reads the allow-list, calls open,
// which must call [Service.Open], tells systemd, and calls run.
func (s *Service) Daemon(ctx context.Context, open, run func(context.Context) error) error {
	defer func() {
		flushing, cancel := context.WithTimeout(context.WithoutCancel(ctx), logFlushTime)
		defer cancel()
		s.Log.Wait(flushing)
	}()
	if s.Allow.File != "" {
		if _, err := s.loadAllowList(); err != nil {
			return fmt.Errorf("--allow-file: %w", err)
		}
	}
	defer s.reloadOnHangup()()
	if err := open(ctx); err != nil {
		return err
	}
	defer tellSystemd(ctx, s.Log)()
	return run(ctx)
}

func (s *Service) loadAllowList() (entries int, err error) {
	entries, err = s.Allow.Load()
	if err == nil && entries+len(s.Allow.fixed) == 0 {
		s.Log.Log(slog.LevelWarn, "the allow-list is empty, so nobody is admitted", slog.String("file", s.Allow.File))
	}
	return entries, err
}

// reloadOnHangup reads the allow-list's file again at each SIGHUP, until stop is
// called. Meanwhile neither that signal nor a log whose reader has gone ends the process.
func (s *Service) reloadOnHangup() (stop func()) {
	hangups, brokenPipes := make(chan os.Signal, 1), make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	signal.Notify(brokenPipes, syscall.SIGPIPE)
	var reloading sync.WaitGroup
	reloading.Go(func() {
		for range hangups {
			if s.Allow.File == "" {
				s.Log.Log(slog.LevelInfo, "there is no --allow-file to read again")
			} else if n, err := s.loadAllowList(); err != nil {
				s.Log.Log(slog.LevelWarn, "the allow-list stays as it was", Cause(err))
			} else {
				s.Log.Log(slog.LevelInfo, "the allow-list was read again", slog.String("file", s.Allow.File), slog.Int("entries", n))
			}
		}
	})
	return func() {
		signal.Stop(brokenPipes)
		signal.Stop(hangups)
		close(hangups)
		reloading.Wait()
	}
}

// tellSystemd says that the service is ready, and that it is stopping when ctx
// ends or stop is called. It does nothing unless systemd has asked to be told.
func tellSystemd(ctx context.Context, log *logqueue.Queue) (stop func()) {
	tell := func(state string) {
		if _, err := daemon.SdNotify(false, state); err != nil {
			log.Log(slog.LevelWarn, "cannot notify systemd", slog.String("state", state), Cause(err))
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
