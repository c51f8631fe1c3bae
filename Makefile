export RUST_TEST_THREADS ?= 4

.PHONY: help generate bench faults lint test services-up services-down

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  %-15s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

generate: ## Write the CRDs, the manifests and the reference pages from their sources
	REGENERATE=1 cargo test --locked --workspace --test generated
	scripts/generate-chart

lint: ## Check formatting, and lint the Rust, shell, Python, Java and Go
	scripts/tools lint
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	cargo clippy --locked --lib --bins -- -D warnings
	cargo clippy --locked --package memory-store --all-targets -- -D warnings
	for feature in remote kubernetes postgres mysql redis zookeeper; do \
		cargo clippy --locked --lib --no-default-features --features $$feature -- -D warnings || exit; \
	done
	scripts/lint-scripts
	scripts/lint-java
	clients/go/lint

.PHONY: client-libraries
# The example brings in the tests' features, so that the dependencies are built only once.
client-libraries: ## Build the debug libraries of the Python and Java clients, and dlock itself
	cargo build --locked --workspace --lib --bins --example guard

test: client-libraries ## Run every test against real servers
	scripts/tools test
	scripts/mutations.py --check
	clients/go/test
	scripts/with-services clients/python/test
	scripts/with-services clients/java/test
	DLOCK_RELEASED=$$(scripts/build-released) scripts/with-services cargo test --locked --workspace --no-fail-fast

.PHONY: mutations
mutations: client-libraries ## Remove safeguards in turn, in a copy, and expect the history checker to notice
	scripts/tools test
	scripts/with-services scripts/mutations.py $(ONLY)

FAULTS ?= 200
GRANTS ?= 20000

faults: client-libraries ## Break real processes on every backend (BACKENDS="redis mysql" FAULTS=200 GRANTS=20000 SEED=1)
	scripts/tools test
	DLOCK_FAULTS_ON="$(BACKENDS)" DLOCK_FAULTS="$(FAULTS)" DLOCK_GRANTS="$(GRANTS)" DLOCK_SEED="$(SEED)" \
		SERVICES=postgres scripts/with-services cargo test --locked --release --test faults

bench: ## Measure dlock beside its peers (only some sections: ONLY="cycles-redis idle")
	scripts/tools test
	scripts/build-static
	cargo build --locked --target-dir target --profile peers --features bench --bin bench
	clients/go/with-client-go build -o target/peers/etcd-mutex ./benches/peers/etcd
	rm -rf target/peers/python target/peers/java
	clients/java/build target/peers/java
	clients/python/build target/peers/python
	python3 -m zipfile --extract target/peers/python/*.whl target/peers/python
	DLOCK_TEST_BINARY=$(CURDIR)/target/release/dlock scripts/with-services target/peers/bench $(ONLY)

services-up: ## Start the test servers on 127.0.0.1 (only some: SERVICES="kubernetes redis")
	scripts/services up $(SERVICES)
	scripts/prepare-services

services-down: ## Stop the test servers and delete their data
	scripts/services down

.PHONY: demo image push check-packages

demo: ## Show an election and two failovers on a real API server
	cargo build --locked --target-dir target
	scripts/demo target/debug/dlock

image: ## Build the OCI image in target/image (from a static binary of your own: BINARY=...)
	$(if $(BINARY),,scripts/build-static)
	scripts/image $(or $(BINARY),target/release/dlock) target/image

.PHONY: dist
dist: ## Build a release's archives, chart, image and clients in target/dist (TARGETS="..." PROFILE=dev)
	scripts/dist

push: ## Push the image that `make image` built: IMAGE=REPOSITORY:TAG (another: LAYOUT=target/dist/image)
	"$$(scripts/tools --bin)/crane" push $(or $(LAYOUT),target/image) $(or $(IMAGE),$(error set IMAGE=REPOSITORY:TAG))

.PHONY: e2e
e2e: $(if $(E2E_KUBECONFIG),,image) ## Run real pods, in E2E_KUBECONFIG's cluster or a QEMU guest (ONLY="run-* holder")
	set -f; e2e/run $(ONLY)

check-packages: image ## Run the operator from the image, the packaged crate and a git URL
	test "$$(cat target/image/blobs/sha256/* | wc -c)" -le 15000000
	scripts/tools test
	DLOCK_TEST_IMAGE=$(CURDIR)/target/image SERVICES=kubernetes scripts/with-services \
		cargo test --locked --test install -- image::
	scripts/check-packages $(INSTALL_FLAGS)
