HARNESS := tests/harness/harness
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
IMAGE ?= localhost/timebox:$(VERSION)
CA_BUNDLE ?= /etc/ssl/certs/ca-certificates.crt
HOST = $(shell rustc --print host-tuple)
export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: help demo test chaos bench lint generate rootfs image image-demo

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-11s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

demo: ## Rotate, archive, delete and restore on real servers; KEEP=1 leaves them running
	cargo build --locked
	$(HARNESS) run couch-1 minio kube -- tests/harness/demo target/debug/timebox

# Tests mostly wait on servers, so four at once suit even two cores.
test: ## Run the tests on real servers; T=name picks some
	$(HARNESS) install couchdb minio kubernetes couchbackup checks promtool
	RUST_TEST_THREADS=$${RUST_TEST_THREADS:-4} $(HARNESS) run -- cargo test --locked $(T)

bench: ## Time Timebox beside couchbackup, and at scale; B=peer/orders picks some
	$(HARNESS) install couchdb minio kubernetes couchbackup
	$(HARNESS) run -- cargo bench --locked --quiet --bench suite -- $(B)

chaos: ## Retire boxes amid writers, kills and clock jumps; FOR=10m or RETIREMENTS=1000, SEED=n
	$(HARNESS) install couchdb minio kubernetes faketime
	CHAOS_FOR=$(FOR) CHAOS_RETIREMENTS=$(RETIREMENTS) CHAOS_SEED=$(SEED) $(HARNESS) run couch-1 minio kube -- \
		cargo test --locked --test timebox safety::chaos -- --ignored --nocapture

lint: ## Check formatting and run every linter
	$(HARNESS) install checks kubernetes
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	cargo-deny --locked check licenses bans sources
	shellcheck --external-sources $$(git grep -lE '^(#!.*\b(ba)?sh$$|# shellcheck shell=)' -- ':!*.md' ':!*.rs')
	actionlint
	helm lint --strict --quiet charts/timebox

# The chart holds a copy of crds/, because Flux leaves symbolic links out of a source.
generate: ## Rewrite what is generated from the Rust types and the chart
	$(HARNESS) install kubernetes
	cargo run --locked --quiet -- crds --to crds
	UPDATE_DOCS=1 cargo test --locked --quiet --lib the_reference_page
	rm -rf charts/timebox/files/crds && cp -R crds charts/timebox/files/crds
	helm template timebox charts/timebox --namespace timebox-system --set crds.install=false \
		>charts/plain/operator.yaml

# Naming the target keeps the static flag away from build scripts and macros.
rootfs: ## Build the image's files in target/rootfs: a static binary, CA roots and /tmp
	RUSTFLAGS='-C target-feature=+crt-static' cargo build --locked --release --target $(HOST)
	rm -rf target/rootfs
	install -D -m 755 target/$(HOST)/release/timebox target/rootfs/timebox
	install -D -m 644 $(CA_BUNDLE) target/rootfs/etc/ssl/certs/ca-certificates.crt
	install -D -m 644 LICENSE target/rootfs/LICENSE
	install -d -m 1777 target/rootfs/tmp

image: rootfs ## Build IMAGE with buildah and save it as target/image.tar; needs no daemon
	$(HARNESS) install buildah netavark
	tests/harness/image build $(IMAGE)

image-demo: image ## Run the demo from the image's files, as its user; needs root
	$(HARNESS) run couch-1 minio kube -- tests/harness/image demo $(IMAGE)
