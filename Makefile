HARNESS := tests/harness/harness
export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: help test lint

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "  make %-10s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

# Tests mostly wait on servers, so four at once suit even two cores.
test: ## Run the tests on real servers; T=name picks some
	$(HARNESS) install couchdb minio kubernetes couchbackup checks promtool
	RUST_TEST_THREADS=$${RUST_TEST_THREADS:-4} $(HARNESS) run -- cargo test --locked $(T)

lint: ## Check formatting and run every linter
	$(HARNESS) install checks
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	shellcheck --external-sources $$(git grep -lE '^(#!.*\b(ba)?sh$$|# shellcheck shell=)' -- ':!*.md' ':!*.rs')
