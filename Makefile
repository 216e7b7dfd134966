MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt

.PHONY: serve test lint bench

serve: .venv/has-server
	$(BIN)/octavo serve $(MODEL) $(FLAGS)

test: .venv/has-tests
	$(BIN)/pytest $(FLAGS)

lint: .venv/has-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-tests
	$(INSTALL) --quiet --editable ".[bench]"
	$(BIN)/python benchmarks/compare.py $(MODEL) $(FLAGS)

.venv/has-server: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

# optimum-intel asks for torchvision, which text models do not need.
.venv/has-tests: .venv/has-server
	$(INSTALL) --editable ".[test,lint]"
	$(INSTALL) --no-deps optimum-intel
	touch $@
