version: "2"

run:
  build-tags: [ibv, lab]
  allow-parallel-runners: true

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable: [depguard]
  exclusions:
    presets: [std-error-handling]
  settings:
    # The layers, lowest first. Imports point at earlier layers only, and the
    # library links no telemetry SDK, gRPC or NFS server into its users.
    # An entry is a prefix unless it ends in $.
    depguard:
      rules:
        leaves:
          list-mode: strict
          files: ["**/verbs/*.go", "**/rpcrdma/*.go", "**/internal/contain/*.go", "**/internal/rpcmsg/*.go", "**/internal/record/*.go", "!$test"]
          allow:
            - $gostd
        bufpool:
          list-mode: strict
          files: ["**/internal/bufpool/*.go", "!$test"]
          allow:
            - $gostd
            - github.com/xprtrdma/xprtrdma/verbs$
        below-providers:
          list-mode: strict
          files: ["**/verbs/internal/**", "**/verbs/verbstest/*.go", "!$test"]
          allow:
            - $gostd
            - golang.org/x/
            - github.com/xprtrdma/xprtrdma/verbs$
            - github.com/xprtrdma/xprtrdma/verbs/internal/
        providers:
          list-mode: strict
          files: ["**/verbs/ibv/**", "**/verbs/iwarp/**", "**/verbs/memlink/**", "**/verbs/roce/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x/
            - github.com/xprtrdma/xprtrdma/verbs$
            - github.com/xprtrdma/xprtrdma/verbs/internal/
            - github.com/xprtrdma/xprtrdma/verbs/roce/internal/
            - github.com/xprtrdma/xprtrdma/verbs/iwarp/internal/
            - github.com/xprtrdma/xprtrdma/verbs/ibv/internal/
            - github.com/xprtrdma/xprtrdma/internal/loopback$
            - github.com/xprtrdma/xprtrdma/internal/packetio$
            - github.com/xprtrdma/xprtrdma/internal/rxewindows$
            - github.com/xprtrdma/xprtrdma/internal/bufpool$
            - github.com/xprtrdma/xprtrdma/internal/race$
        above-providers:
          list-mode: strict
          files: ["**/verbs/provider/*.go", "**/verbs/rsocket/*.go", "!$test"]
          allow:
            - $gostd
            - golang.org/x/
            - github.com/xprtrdma/xprtrdma/verbs
        trace:
          list-mode: strict
          files: ["**/internal/trace/*.go", "!$test"]
          allow:
            - $gostd
            - go.opentelemetry.io/otel$
            - go.opentelemetry.io/otel/attribute
            - go.opentelemetry.io/otel/codes
            - go.opentelemetry.io/otel/metric
            - go.opentelemetry.io/otel/semconv
            - go.opentelemetry.io/otel/trace
            - github.com/xprtrdma/xprtrdma/internal/contain$
            - github.com/xprtrdma/xprtrdma/internal/rpcmsg$
            - github.com/xprtrdma/xprtrdma/verbs$
        frwr:
          list-mode: strict
          files: ["**/internal/frwr/*.go", "!$test"]
          allow:
            - $gostd
            - github.com/xprtrdma/xprtrdma/internal/sendq$
            - github.com/xprtrdma/xprtrdma/internal/trace$
            - github.com/xprtrdma/xprtrdma/rpcrdma$
            - github.com/xprtrdma/xprtrdma/verbs$
        xprt:
          list-mode: strict
          files: ["**/xprt/*.go", "!$test"]
          allow:
            - $gostd
            - go.opentelemetry.io/otel$
            - go.opentelemetry.io/otel/attribute
            - go.opentelemetry.io/otel/codes
            - go.opentelemetry.io/otel/metric
            - go.opentelemetry.io/otel/semconv
            - go.opentelemetry.io/otel/trace
            - github.com/xprtrdma/xprtrdma/internal/bufpool$
            - github.com/xprtrdma/xprtrdma/internal/contain$
            - github.com/xprtrdma/xprtrdma/internal/frwr$
            - github.com/xprtrdma/xprtrdma/internal/rpcmsg$
            - github.com/xprtrdma/xprtrdma/internal/sendq$
            - github.com/xprtrdma/xprtrdma/internal/trace$
            - github.com/xprtrdma/xprtrdma/rpcrdma$
            - github.com/xprtrdma/xprtrdma/verbs$
        above-xprt:
          list-mode: strict
          files: ["**/xprt/*/*.go", "!$test"]
          allow:
            - $gostd
            - golang.org/x/
            - github.com/rasky/go-xdr/xdr2$
            - github.com/xprtrdma/xprtrdma/internal/bufpool$
            - github.com/xprtrdma/xprtrdma/internal/contain$
            - github.com/xprtrdma/xprtrdma/internal/record$
            - github.com/xprtrdma/xprtrdma/internal/rpcmsg$
            - github.com/xprtrdma/xprtrdma/verbs$
            - github.com/xprtrdma/xprtrdma/xprt$
