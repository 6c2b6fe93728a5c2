PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test guest e2e lint docs protos image lock packaging manifest chart

demo: .venv/installed
	$(BIN)/devplugin demo

test: .venv/installed-test
	@$(BIN)/python -m compileall -q devplugin  # many tests start it afresh
	$(BIN)/pytest -q -n 3

# Soft-RoCE NICs in two QEMU guests. Needs the Debian packages in tests/guest/packages.txt.
guest: .venv/guest/installed
	tests/guest/run.sh .venv/guest/bin/python

# pyverbs comes with Debian's Python, and no other can import it.
.venv/guest/installed: pyproject.toml
	/usr/bin/python3 -m venv --system-site-packages .venv/guest
	.venv/guest/bin/pip install --quiet --disable-pip-version-check --editable '.[test]'
	@touch $@

# build/image.tar, with no registry. Needs the Debian packages in tests/e2e/packages.txt.
image:
	tests/e2e/build-image.sh

# The image and the chart on a real one-node cluster, as root. E2E takes pytest's arguments.
e2e: .venv/installed-test image
	tests/e2e/cluster.sh run build/image.tar \
		sh -c 'exec $(BIN)/pytest tests/e2e -v --lab --kubeconfig="$$KUBECONFIG" "$$@"' pytest $(E2E)

# The image's pins. They move only where pyproject.toml demands it, or with LOCK_FLAGS=--upgrade.
LOCK = .venv/lock/bin/uv pip compile --quiet --generate-hashes --python-version 3.11 \
	--python-platform linux --custom-compile-command 'make lock' $(LOCK_FLAGS)
lock: .venv/lock/bin/uv
	$(LOCK) pyproject.toml -o deploy/requirements.txt
	echo 'setuptools>=70.1' | $(LOCK) - -o deploy/requirements-build.txt

.venv/lock/bin/uv:
	$(PYTHON) -m venv .venv/lock
	.venv/lock/bin/pip install --quiet --disable-pip-version-check uv

packaging:
	PYTHON=$(PYTHON) tests/packaging.sh

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tables and the picture in docs/ that are derived from the code. A test fails while they are out of date.
docs: .venv/installed
	$(BIN)/python -m docs.derive
	echo '{version: 1, nics: {include: [rails]}}' >.venv/rails.yaml
	$(BIN)/devplugin topo --topology hgx-h100 --config .venv/rails.yaml -o svg \
		--highlight GPU2,GPU3,mlx5_2,mlx5_3 >docs/hgx-h100.svg

# These two need helm, and `chart` needs promtool, but no cluster. `tests/e2e/cluster.sh install`
# fetches both, and `tests/e2e/cluster.sh tool make chart` finds them.
RENDER := echo '\# Generated from deploy/helm/devplugin by `make manifest`. Name your own image: docs/install.md.' \
	&& helm template devplugin deploy/helm/devplugin --namespace kube-system --kubeconfig /dev/null

manifest:
	text=$$($(RENDER)) && printf '%s\n' "$$text" >deploy/devplugin.yaml

chart: .venv/installed-test
	helm lint --strict deploy/helm/devplugin --kubeconfig /dev/null
	printf '%s\n' "$$($(RENDER))" | diff -u deploy/devplugin.yaml - \
		|| { echo 'deploy/devplugin.yaml is stale; run `make manifest`' >&2; exit 1; }
	$(BIN)/pytest -q tests/deploy/rendered*.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@ .venv/installed

protos: .venv/installed-lint
	for name in frontends/deviceplugin/deviceplugin frontends/dra/dra frontends/nri/nri kube/podresources; do \
		$(BIN)/python -m grpc_tools.protoc -Idevplugin/$$(dirname $$name)=protos \
			--python_out=. --pyi_out=. devplugin/$$name.proto || exit; \
		sed -i '1i # mypy: disable-error-code=type-arg' devplugin/$${name}_pb2.pyi; \
	done
