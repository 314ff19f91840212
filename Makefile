GO ?= go
GOLANGCI_LINT ?= golangci-lint
# The linter's cache holds absolute paths, so one that is shared would report on the files of other checkouts.
export GOLANGCI_LINT_CACHE ?= $(CURDIR)/bin/lint-cache

# With its profile, testing rpcping would compile all that it imports a second time.
GOTEST := $(GO) test -pgo=off

# How long `make fuzz` gives each target.
FUZZTIME ?= 10s
# More flags for go test, such as TESTFLAGS='-run Loss -v'.
TESTFLAGS ?=
# Flags for `make bench`, such as BENCHFLAGS='-groups transport -short'.
BENCHFLAGS ?=
# Flags for `make soak`, such as SOAKFLAGS='-checks load -duration 2m'.
SOAKFLAGS ?=
# The packages that `make integration` tests, from integration/.
LAB_PACKAGES ?= ./...
# The packages that `make interop` tests, from integration/.
INTEROP_PACKAGES ?= ./interop/...

# One that ends in /ibv can use RDMA cards. It needs cgo and the libibverbs headers, so it is for this machine's CPU.
PLATFORMS := linux/$(shell $(GO) env GOHOSTARCH)/ibv linux/amd64 linux/arm64 linux/386 darwin/amd64 darwin/arm64 windows/amd64
# What differs between 64-bit Unix systems. Vetting everything takes a minute for each.
SYSTEM_PACKAGES := ./internal/packetio ./internal/sock ./verbs/iwarp ./verbs/roce ./verbs/shm ./xprt/nfs ./xprt/nfsd
# The examples that need other projects, and so are modules of their own.
EXAMPLE_MODULES := examples/generated examples/gonfs
# Where `make dist` makes its directory, dist/.
DIST_PARENT ?= .
DIST := $(DIST_PARENT)/dist
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo devel)

# Run by its version, so that it adds nothing to go.mod.
APIDIFF := golang.org/x/exp/cmd/apidiff@v0.0.0-20261113113407-e3970619a1a4
# The release's API as apidiff's export data, so that the check needs no git history.
RELEASE_API := testdata/release-api.zip
# The breaks of that API for which CHANGELOG.md has an upgrade step, as apidiff words them.
API_BREAKS := testdata/api-breaks.txt

.PHONY: help build test race standins lint integration interop bench pgo soak fuzz dist api apidiff release-api clean

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-12s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: ## Build bin/rpcping; TAGS=ibv adds real NICs
	$(GO) build -tags '$(TAGS)' -o bin/ ./cmd/rpcping

test: ## Run the tests that need only Go
	CGO_ENABLED=0 $(GOTEST) $(TESTFLAGS) ./...
	cd integration && CGO_ENABLED=0 $(GOTEST) $(TESTFLAGS) ./xdr/...
	@set -e; for module in $(EXAMPLE_MODULES); do (cd $$module && CGO_ENABLED=0 $(GOTEST) $(TESTFLAGS) ./...); done

race: ## Run them under the race detector (needs a C compiler)
	$(GOTEST) -race $(TESTFLAGS) ./...

standins: ## Test ibv on a stand-in for each card's driver (needs a C compiler and the libibverbs headers)
	$(GOTEST) -tags ibv -run StandIn $(TESTFLAGS) ./xprt ./cmd/rpcping/...
	$(GOTEST) -race -tags ibv -run StandIn $(TESTFLAGS) ./verbs/ibv

lint: ## Lint every module, and vet for other platforms (needs golangci-lint and the libibverbs headers)
	$(GOLANGCI_LINT) run ./...
	@set -e; for module in integration $(EXAMPLE_MODULES); do (cd $$module && $(GOLANGCI_LINT) run ./...); done
	CGO_ENABLED=0 $(GO) vet ./...
	CGO_ENABLED=0 GOOS=linux GOARCH=386 $(GO) vet ./...
	CGO_ENABLED=0 GOOS=windows GOARCH=amd64 $(GO) vet ./...
	CGO_ENABLED=0 GOOS=linux GOARCH=arm64 $(GO) vet $(SYSTEM_PACKAGES)
	CGO_ENABLED=0 GOOS=darwin GOARCH=arm64 $(GO) vet $(SYSTEM_PACKAGES)

# One package at a time: each runs its two guests side by side.
integration: ## Test against Linux under QEMU (needs root on Debian 12); LAB_KERNEL=6.1 for the older kernel
	integration/lab/lab build
	cd integration && $(GOTEST) -tags lab -count 1 -p 1 -timeout 30m $(TESTFLAGS) $(LAB_PACKAGES)

interop: ## Run the slow tests against other people's programs (needs root on Debian 12)
	integration/lab/lab build
	cd integration && $(GOTEST) -tags lab,interop -count 1 -p 1 -timeout 60m $(TESTFLAGS) $(INTEROP_PACKAGES)

bench: ## Measure against peers, or against another commit; see integration/bench/README.md
	@cd integration && $(GO) run ./bench $(BENCHFLAGS)

pgo: ## Make the profile that guides rpcping's build anew; it ages as the fast path changes
	$(GOTEST) -run NONE -bench Profile -benchtime 1x -o /dev/null -cpuprofile cmd/rpcping/default.pgo ./cmd/rpcping

soak: ## Check memory under 20 minutes of load, floods and a storm of connections (needs Linux)
	@cd integration && $(GO) run ./soak $(SOAKFLAGS)

fuzz: ## Run every fuzz target for FUZZTIME
	@set -e; packages=$$($(GO) list ./...); for p in $$packages; do \
		tests=$$($(GOTEST) -list '^Fuzz' $$p) || { echo "$$tests"; exit 1; }; \
		for f in $$(echo "$$tests" | grep '^Fuzz'); do \
			echo "$$p $$f"; \
			$(GOTEST) -run '^$$' -fuzz "^$$f\$$" -fuzztime $(FUZZTIME) $$p; \
		done; \
	done

dist: ## Make archives of rpcping, its man pages and its systemd unit in dist/, for each of PLATFORMS
	@set -e; rm -rf $(DIST); mkdir -p $(DIST)/extras/man1 $(DIST)/extras/completions; \
	$(GO) build -tags manpages -ldflags '-X main.version=$(VERSION)' -o $(DIST)/extras/ ./cmd/rpcping; \
	$(DIST)/extras/rpcping manpages $(DIST)/extras/man1; \
	for shell in bash zsh fish; do $(DIST)/extras/rpcping completion $$shell >$(DIST)/extras/completions/rpcping.$$shell; done; \
	for p in $(PLATFORMS); do \
		name=rpcping-$(VERSION)-$$(echo $$p | tr / -); \
		case $$p in */ibv) cgo=1 tags=ibv p=$${p%/ibv};; *) cgo=0 tags=;; esac; \
		CGO_ENABLED=$$cgo GOOS=$${p%/*} GOARCH=$${p#*/} $(GO) build -tags "$$tags" -trimpath -ldflags '-s -w -X main.version=$(VERSION)' -o $(DIST)/$$name/ ./cmd/rpcping; \
		cp -R LICENSE README.md CHANGELOG.md SECURITY.md docs $(DIST)/$$name/; \
		case $$p in windows/*) ;; *) cp -R $(DIST)/extras/man1 $(DIST)/extras/completions $(DIST)/$$name/ ;; esac; \
		case $$p in linux/*) cp -R packaging $(DIST)/$$name/ ;; esac; \
		tar -C $(DIST) -czf $(DIST)/$$name.tar.gz $$name; \
		rm -r $(DIST)/$$name; \
		echo $(DIST)/$$name.tar.gz; \
	done; rm -r $(DIST)/extras

api: ## List the public API in api.txt
	$(GO) run ./internal/testkit/apilist >api.txt

# apidiff exits with 0 whatever it finds, so its output decides.
apidiff: ## Fail if the public API, or rpcping's flags or JSON, break the release's, or if api.txt is stale
	@set -e; broken=$$(CGO_ENABLED=0 $(GO) run $(APIDIFF) -m -incompatible $(RELEASE_API) $$($(GO) list -m) 2>&1) || { echo "$$broken"; exit 1; }; \
		! echo "$$broken" | grep '^- ' | grep -vxFf $(API_BREAKS)
	@$(GO) run ./internal/testkit/apilist | diff api.txt - || { echo 'api.txt is out of date: run make api'; exit 1; }
	$(GOTEST) -run '^TestReleased' ./cmd/rpcping

release-api: ## At a release, make its API the one that apidiff holds to
	CGO_ENABLED=0 GOFLAGS=-trimpath $(GO) run $(APIDIFF) -m -w $(RELEASE_API) $$($(GO) list -m)
	zip -q -d $(RELEASE_API) '*/internal/*' '*/cmd/*' '*/examples/*'
	: >$(API_BREAKS)

clean: ## Remove bin/ and dist/
	rm -rf bin dist
