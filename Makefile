PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
OLD := fixtures/0.3.1/train_adam_weight_norm_dim_none

.PHONY: demo zoo docs test test-fast test-gpu lint lock

demo: $(READY)
	mkdir -p build
	$(BIN)/ckptcompat migrate $(OLD).pth --to 2.x -o build/vocoder.pth --force
	$(BIN)/ckptcompat verify build/vocoder.pth --model fixtures/models.py:vocoder --reference $(OLD).npz

zoo: $(READY)
	$(BIN)/ckptcompat zoo examples/zoo/zoo.toml --baseline examples/zoo/baseline.json \
	  --junit build/zoo.xml --markdown build/zoo.md --html build/zoo.html --cache-dir build/zoo-cache
	CKPTCOMPAT_CACHE=build/zoo-cache $(BIN)/python -m pytest examples/zoo

docs: $(READY)
	$(BIN)/python docs/generate.py

# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the package again.
test: $(READY)
	$(BIN)/python -m compileall -q ckptcompat
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

test-fast: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 -m 'not slow'

test-gpu: $(READY)
	$(BIN)/python -m pytest -p tests.gpu.proof tests/gpu tests/verification/test_simulation.py -k 'not simulated'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(READY): pyproject.toml requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation -e .
	touch $@

# Moves everything but torch to its newest release. The CUDA packages are left out: torch pins its own.
lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/python -m pip install --quiet --upgrade pip
	build/lock/bin/python -m pip install --quiet $$(grep '^torch==' requirements-dev.txt) . --group dev
	{ echo '# The development environment, locked. `make lock` writes this file.'; \
	  build/lock/bin/python -m pip freeze --all --exclude pip --exclude ckptcompat \
	  | grep -v -E '^(nvidia-|cuda-|triton)' | sed 's/+.*//'; } > build/lock/pins.txt
	mv build/lock/pins.txt requirements-dev.txt
