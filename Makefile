PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo study replication test lint reference gpu-check

demo: .venv/.installed
	$(BIN)/robustnets study experiment=demo $(ARGS)

study: .venv/.installed
	$(BIN)/robustnets study attack.queries=300 $(ARGS)

replication: .venv/.installed
	for verb in fit evaluate; do \
	  $(BIN)/robustnets $$verb experiment=cpu model=cnn $(ARGS) && \
	  $(BIN)/robustnets $$verb experiment=cpu model=vgg16_narrow replicates.count=5 $(ARGS) && \
	  $(BIN)/robustnets $$verb experiment=cpu model=inception_v3_narrow replicates.count=4 \
	    data.train_images=10000 recipe.epochs=10 $(ARGS) || exit; \
	done
	$(BIN)/robustnets train -m out=runs/cpu recipe=converged model.width=0.25,0.5 replicates=bootstrap replicates.count=4 $(ARGS)
	$(BIN)/robustnets report out=runs/cpu $(ARGS)

test: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/.installed
	$(BIN)/python -m robustnets.cli.reference

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.installed

gpu-check: .venv/.installed-dev
	$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "gpu-check needs a CUDA device")'
	$(BIN)/pytest -m gpu
	$(BIN)/python benchmarks/training.py --device cuda cnn --guess 3 8 --most 8
	$(BIN)/python benchmarks/training.py --device cuda vgg16 --guess 2 4 --most 4
	$(BIN)/python benchmarks/training.py --device cuda inception_v3 --guess 2 2 --most 2
	$(BIN)/python benchmarks/hourly.py --device cuda
