# `make test` sets up .venv on a fresh machine; `make PYTHON=python test` uses the active environment.
# `make train ARGS="--device cuda"` passes options to `recallrl train`.
PYTHON ?= .venv/bin/python
READY := $(if $(filter .venv/%,$(PYTHON)),.venv/ready)

# pip would byte-compile every installed file, though few are ever imported. Those are compiled on first use, and cached.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-all lint

train: $(READY)
	$(PYTHON) -m recallrl.scripts train $(ARGS)

test: $(READY)
	$(PYTHON) -m pytest -q -n 2 --dist worksteal -m "not slow"

test-all: $(READY)
	$(PYTHON) -m pytest -q -n 2 --dist worksteal

# mypy cannot follow the package-dir mapping in pyproject.toml, so symbolic links reproduce it.
lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	mkdir -p build/typed/recallrl
	ln -sf $(addprefix $(CURDIR)/,common acceleration memory_cores optimizers envs agents sequence_bench experiments scripts) build/typed/recallrl/
	cd build/typed && $(if $(READY),$(CURDIR)/)$(PYTHON) -m mypy --config-file ../../pyproject.toml -p recallrl

.venv/ready: pyproject.toml
	python3 -m venv .venv
	.venv/bin/pip install --quiet --no-compile torch==2.13.0
	.venv/bin/pip install --quiet --no-compile --editable '.[dev]'
	touch $@
