version: "2"

run:
  build-tags: [ibv, lab, interop, manpages]
  allow-parallel-runners: true

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable: [depguard, forbidigo]
  exclusions:
    presets: [std-error-handling]
  settings:
    forbidigo:
      forbid:
        - pattern: ^synctest\.Test$
          msg: use bubble.Test, which keeps the race detector from crashing
    # The compiler keeps each private package under the folder that uses it, and
    # TestLibraryDependencies keeps other modules out of the library. These rules
    # hold the rest: the public packages that must not know of those above them.
    # An entry is a prefix unless it ends in $.
    depguard:
      rules:
        leaves:
          list-mode: strict
          files: ["**/verbs/*.go", "**/rpcrdma/*.go", "!$test"]
          allow:
            - $gostd
        providers:
          list-mode: strict
          files: ["**/verbs/*/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x/
            - github.com/xprtrdma/xprtrdma/verbs
            - github.com/xprtrdma/xprtrdma/internal/
        trace:
          list-mode: strict
          files: ["**/trace/*.go", "!$test"]
          allow:
            - $gostd
            - go.opentelemetry.io/otel
            - github.com/xprtrdma/xprtrdma/internal/
            - github.com/xprtrdma/xprtrdma/verbs$
        frwr:
          list-mode: strict
          files: ["**/frwr/*.go", "!**/internal/frwr/*.go", "!$test"]
          allow:
            - $gostd
            - github.com/xprtrdma/xprtrdma/verbs$
