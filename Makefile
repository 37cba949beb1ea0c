# Each target sets up what it needs in .venv/ and build/. docs/contributing.md describes them.
PYTHON ?= python3
IMAGE ?= localhost/ascend-device-plugin:v$(VERSION)
BUILDER ?= $(if $(shell command -v docker),docker,buildah)
K8S ?= 1.34
BUNDLE_PYTHONS ?= 3.9 3.10 3.11 3.12 3.13 3.14

VERSION := $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' ascend_device_plugin.py)
PROGRAM := ascend_device_plugin.py deviceplugin_pb2.py deviceplugin_pb2_grpc.py
BUNDLED := $(PROGRAM) deviceplugin.proto config.yaml daemonset*.yaml charts examples Dockerfile .dockerignore \
	Makefile pyproject.toml requirements*.txt README*.md CHANGELOG.md docs testbed tests test_plugin.py .ci .github
# What pytest and Hypothesis add before Python 3.11. `pip download` judges that by its own Python, not the target's.
BACKPORTS := exceptiongroup tomli
# In an unpacked bundle, packages come from its wheels.
OFFLINE := $(if $(wildcard SHA256SUMS),--no-index --find-links wheels)
RUN := .venv/bin/python
export K8S
unexport PYTHONDONTWRITEBYTECODE # or each of the test workers would compile every test
export GRPC_VERBOSITY := ERROR
export GRPC_ENABLE_FORK_SUPPORT := 0

.PHONY: demo test lint e2e test-packaging soak bench cluster-tools proto image bundle bundle-amd64 bundle-arm64 clean

demo: .venv/dev
	@$(RUN) -m testbed.standins.demo

# Most tests wait on the daemon's timers, so more workers than cores pay off.
test: .venv/dev
	$(RUN) -m pytest -q -n 16 --dist loadgroup

lint: .venv/lint
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

e2e: .venv/dev cluster-tools
	testbed/cluster/sandbox.sh $(RUN) -m pytest -v $(or $(TESTS),tests/e2e) $(ARGS)

test-packaging: .venv/dev
	$(RUN) -m pytest -v tests/packaging/test_installs.py $(ARGS)

soak: .venv/dev
	$(RUN) -m testbed.standins.soak $(ARGS)

bench: .venv/dev cluster-tools
	testbed/cluster/sandbox.sh $(RUN) -u -m testbed.bench $(ARGS)

cluster-tools: .venv/dev
	testbed/cluster/install-cluster-tools.sh
	$(RUN) -m pip download -q -r requirements.txt -d build/wheels

# Code from this old generator loads in old and new images alike. It has wheels for Python 3.9 to 3.11.
proto:
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/pip install -q --only-binary=:all: grpcio-tools==1.49.1 'setuptools<80'
	build/protoc/bin/python -m grpc_tools.protoc -I. --python_out=. --grpc_python_out=. deviceplugin.proto

image:
	$(BUILDER) build $(if $(BASE_IMAGE),--build-arg BASE_IMAGE=$(BASE_IMAGE)) $(addprefix -t ,$(IMAGE)) .

bundle: bundle-amd64 bundle-arm64
bundle-amd64: MACHINE := x86_64
bundle-arm64: MACHINE := aarch64
bundle-amd64 bundle-arm64: NAME = ascend-device-plugin-$(VERSION)-$(@:bundle-%=%)
bundle-amd64 bundle-arm64: .venv/dev
	rm -rf build/$(NAME) && mkdir -p build/$(NAME) dist
	cp -RP $(BUNDLED) build/$(NAME)
	$(RUN) -m pip wheel -q --no-deps -w build/$(NAME)/wheels build/$(NAME)
	cd build/$(NAME) && rm -rf build *.egg-info $$(find . -name __pycache__)
	for version in $(BUNDLE_PYTHONS); do \
		$(RUN) -m pip download -q -r requirements-dev.txt $(BACKPORTS) -d build/$(NAME)/wheels --only-binary=:all: \
			--python-version $$version --platform manylinux2014_$(MACHINE) || exit; \
	done
	cd build/$(NAME) && sums=$$(find . -type f | sort | xargs sha256sum) && echo "$$sums" > SHA256SUMS
	tar -C build --owner=0 --group=0 -czf dist/$(NAME).tar.gz $(NAME)

.venv/dev: requirements.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(RUN) -m pip install -q --disable-pip-version-check $(OFFLINE) -r requirements-dev.txt
	@touch $@

.venv/lint: .venv/dev requirements-lint.txt
	$(RUN) -m pip install -q --disable-pip-version-check -r requirements-lint.txt
	@touch $@

clean:
	rm -rf .venv build dist
