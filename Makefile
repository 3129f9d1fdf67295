PYTHON ?= python3
JOBS ?= 2
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct

PY := .venv/bin/python
ANY_PY := $(if $(wildcard $(PY)),$(PY),$(PYTHON))
PYTEST := $(PY) -m pytest -q --timeout 900
# Tiny models gain nothing from a second thread, so workers take whole files instead.
# There is one more of them than cores, since many tests wait for a server or a timeout.
SPREAD := OMP_NUM_THREADS=1 $(PYTEST) -n $$(($(JOBS) + 1)) --dist loadfile --no-loadscope-reorder
NBVAL := $(SPREAD) --nbval --nbval-current-env
CHAPTER = $(or $(CH),$(error Name a chapter, as in: make $@ CH=10))
# The stamp is named after the pins' contents, so that only a real change to them runs pip again.
# A .venv that is a link belongs to another checkout, and is used as it is.
STAMP := $(shell test -L .venv || echo .venv/pins-$$(cat constraints.txt pyproject.toml | cksum | cut -d' ' -f1))
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: help setup serve bytecode test quick lint test-chapters test-exercises test-gpu edit save export surface book lab

help:
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-15s %s\n", $$1, $$2}' Makefile

setup: $(STAMP) ## install the pinned versions in .venv; the other commands do this when they need to

.venv/pins-%:
	@$(ANY_PY) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else sys.argv[1] % sys.version_info[:2])' \
		'Python 3.11 or later is needed, but $(ANY_PY) is %d.%d. Remove any .venv and name a newer one: make PYTHON=python3.12 $(MAKECMDGOALS)'
	@$(PY) -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv .venv
	@rm -f .venv/pins-*
	$(PY) -m pip install -c constraints.txt -e '.[dev]'
	@touch $@

serve: setup ## serve MODEL, with the flags in ARGS
	.venv/bin/engine serve "$(MODEL)" $(ARGS)

# Once, even where Python is told to write no bytecode.
bytecode: setup
	@$(PY) -m compileall -q engine nbs/book

# The chapters come last: they are short, so the workers finish together.
test: lint bytecode ## everything that CI runs, on JOBS cores
	$(NBVAL) tests nbs/*.ipynb

quick: lint bytecode ## lint, the chapters changed since the last commit, and the tests not marked slow
	$(NBVAL) -m 'not slow' tests $$(git diff --name-only --diff-filter=d HEAD -- 'nbs/*.ipynb'; git ls-files -o --exclude-standard 'nbs/*.ipynb')

lint: setup ## ruff, mypy, and the book's own rules
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(PY) tools/check_book.py

test-chapters: bytecode ## run every chapter, or chapter CH, and compare its outputs
	$(NBVAL) nbs/$(CH)*.ipynb

test-exercises: bytecode ## the same, and then the solutions of each chapter's exercises
	$(NBVAL) -p tools.exercises nbs/$(CH)*.ipynb

test-gpu: ## the tests that need a card, with plain pytest; installs nothing
	$(ANY_PY) -m pytest -m gpu tests $(ARGS)

edit: setup ## edit chapter CH as text in $EDITOR, then export and run it
	$(PY) tools/chapter.py edit $(CHAPTER)

save: setup ## format, export and run chapter CH, and store its outputs
	$(PY) tools/chapter.py save $(CHAPTER)

export: setup ## write engine/ from the notebooks
	$(PY) -c 'from nbdev.doclinks import nbdev_export; nbdev_export.__wrapped__()'

surface: setup ## add the new public names, flags, routes and keys to tests/surface.txt
	PYTHONPATH=$$PYTHONPATH:nbs $(PY) tests/surface.py

book: setup ## build the site in _site/; needs Quarto
	$(PY) tools/build_site.py

lab: setup ## open the chapters in JupyterLab, with the flags in ARGS
	@test -x .venv/bin/jupyter-lab || $(PY) -m pip install -c constraints.txt jupyterlab
	PATH="$(CURDIR)/.venv/bin:$$PATH" .venv/bin/jupyter-lab nbs/index.ipynb --ServerApp.root_dir=. $(ARGS)
