PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
UV := $(BIN)/uv --quiet
ENVS ?= build

.PHONY: api bench bench-peers coverage test test-slow test-lowest test-python fuzz fuzz-api crash-matrix test-model lint format demo cluster soak

test: .venv/.dev  ## Every test that needs no key and no large download.
	$(BIN)/pytest --numprocesses 2

test-slow: .venv/.dev  ## Tests that install the package, or wait for real timeouts.
	$(BIN)/pytest -m slow

# The tests of the measured packages, in two halves. coverage.py starts each, because pytest's
# plugins would begin to measure only after ours has imported the package.
FIRST_HALF := tests/kernel tests/agents tests/remote tests/systems tests/samples tests/pool \
	tests/test_runner.py tests/tools tests/mcp/test_tools.py tests/evaluation
SECOND_HALF := tests/sessions tests/postgres tests/inbox tests/server
COVER := $(BIN)/coverage run -m pytest --quiet -p no:cacheprovider

coverage: .venv/.dev  ## Fail unless the kernel, the agents and the stores each have 95% of branches.
	$(BIN)/coverage erase
	$(COVER) $(FIRST_HALF) & first=$$!; $(COVER) $(SECOND_HALF); second=$$?; wait $$first && exit $$second
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report
	$(BIN)/coverage json --quiet
	$(BIN)/python tests/coverage_gate.py

# With --no-deps each pin is the declared bound itself, so one that cannot be met fails.
test-lowest: .venv/.dev  ## `test`, with the lowest version that we declare of each dependency.
	$(UV) venv --clear --python $(BIN)/python $(ENVS)/lowest
	$(UV) pip compile --resolution lowest-direct --no-deps --all-extras pyproject.toml \
		--output-file $(ENVS)/lowest/pins.txt
	$(call test-in,$(ENVS)/lowest,--constraint $(ENVS)/lowest/pins.txt)

test-python: .venv/.dev  ## `test`, on another Python: a version, a command or a path, as in ON=3.13.
	$(UV) venv --clear --python $(or $(ON),$(error Name a Python, as in ON=3.13)) $(ENVS)/python
	$(call test-in,$(ENVS)/python)

define test-in
$(UV) pip install --python $1 --constraint constraints.txt $2 --editable '.[all]' --group test
$1/bin/pytest --numprocesses 2 $(TESTS)
endef

crash-matrix: .venv/.dev  ## Every crash point and many random trees, of which `test` runs a sample.
	RETINUE_TEST_WHOLE=1 $(BIN)/pytest --quiet tests/systems

fuzz: .venv/.dev  ## Ten minutes of damaged streams through the parsers, of which `test` runs a sample.
	RETINUE_FUZZ_SECONDS=600 $(BIN)/pytest --quiet --capture=no tests/models/test_fuzz.py

soak: .venv/.dev  ## 2,000 runs on a cluster whose parts are killed, of which `test-slow` runs a sample.
	RETINUE_TEST_WHOLE=1 $(BIN)/pytest --quiet --capture=no -m slow tests/temporal/test_soak.py

fuzz-api: .venv/.dev  ## schemathesis against the HTTP API, of which `test` runs a sample.
	RETINUE_TEST_WHOLE=1 $(BIN)/pytest --quiet --capture=no -m slow tests/server/test_openapi.py

test-model: .venv/.dev  ## A real small model, end to end.
	$(BIN)/pytest -m real_model

bench: .venv/.installed  ## Each feature through each interface. CONVERSATIONS=FILE gives it your text.
	$(BIN)/python -m benchmarks.interfaces $(CONVERSATIONS) $(OPTIONS)

PEERS := $(patsubst benchmarks/peers/pins/%.txt,$(ENVS)/peers/%/.installed,$(wildcard benchmarks/peers/pins/*.txt))

bench-peers: .venv/.installed $(PEERS)  ## CPU for a turn, beside other frameworks. Takes CONVERSATIONS too.
	$(BIN)/python -m benchmarks.peers --envs $(ENVS)/peers $(CONVERSATIONS) $(OPTIONS)

$(ENVS)/peers/%/.installed: benchmarks/peers/pins/%.txt | .venv/.installed
	$(BIN)/python -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --requirement $<
	@echo > $@

api: .venv/.installed  ## Write docs/api.md, the snapshot of all that is public.
	$(BIN)/python scripts/api.py

lint: .venv/.dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

# The message reaches the command through the environment, unexpanded, so that it stays text.
unexport MESSAGE
demo: export DEMO_MESSAGE := $(value MESSAGE)
demo: .venv/.installed  ## A refund that outlives its process, on RETINUE_MODEL or else the local model.
	@$(BIN)/retinue demo $${DEMO_MESSAGE:+-- "$$DEMO_MESSAGE"}

cluster: .venv/.installed  ## PostgreSQL, Temporal, two workers and a server, on loopback.
	@exec $(BIN)/python scripts/cluster.py --port $(or $(PORT),8000) $(or $(AGENT),examples/support_desk/desk.py)

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Retinue needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable '.[all]'
	@echo > $@

.venv/.dev: .venv/.installed constraints.txt
	$(PIP) 'pip>=25.1'
	$(PIP) --constraint constraints.txt --group dev
	@echo > $@
