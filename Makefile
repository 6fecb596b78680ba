AIRFLOW ?= 3.4
DB ?=
ARGS ?=
# The system's Python is built with optimisations, and runs the tests a fifth faster than a default build by pyenv.
SUITS := import sys, ensurepip; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell /usr/bin/python3 -c '$(SUITS)' 2>/dev/null && echo /usr/bin/python3 || echo python3)

PINS := devel-common/requirements
EXAMPLES := devel-common/dags
VENV := .venvs/$(AIRFLOW)
UV := .venvs/uv/bin/uv
INSTALL := $(UV) pip install --quiet --no-deps --compile-bytecode
COMPILE := $(UV) pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate
BASELINE = $(UV) venv --quiet --clear --python .venvs/uv/bin/python $(@D) \
	&& $(INSTALL) --python $(@D) $(addprefix -r ,$^) && touch $@

.PHONY: venv fab bench demo soak test check pins digests
.PRECIOUS: .venvs/%/.ready

venv: $(VENV)/.ready $(if $(filter mariadb,$(DB)),$(VENV)/.mariadb)

# The test of Airflow's FAB auth manager puts this folder on its path, on either line.
fab: .venvs/fab/.installed

# KEEP=1 keeps Airflow up afterwards, to look around.
demo: venv
	@$(VENV)/bin/python -m webhooks_devel.demo $(if $(filter-out 0,$(KEEP)),--keep)

# ARGS takes --short, --upgrade, --teams, --seed N and --keep.
soak: venv
	@$(VENV)/bin/python -m webhooks_devel.soak $(ARGS)

# A plain run has three parts side by side, on the best database installed. The live part often waits.
# It takes two cases of each database test. With DB or ARGS, as in CI, all of them run.
test: venv
ifeq ($(DB)$(ARGS),)
	@$(VENV)/bin/pytest -m live >$(VENV)/live.log 2>&1 & live=$$!; \
	$(VENV)/bin/pytest --cases 2 -m "not live and second_half" >$(VENV)/second.log 2>&1 & half=$$!; \
	trap 'kill $$live $$half' INT TERM; \
	$(VENV)/bin/pytest --cases 2 -m "not live and not second_half"; first=$$?; \
	wait $$half; second=$$?; cat $(VENV)/second.log; \
	wait $$live; third=$$?; cat $(VENV)/live.log; exit $$((first || second || third))
else
	$(VENV)/bin/pytest $(if $(DB),--db $(DB)) $(ARGS)
endif

# ONLY="name ..." picks benchmarks. The sources get bytecode first, as an installed package has.
AIRFLOWS := $(if $(filter-out latency burst,$(or $(ONLY),all)),$(addsuffix -$(AIRFLOW),stock installed peer))
RIVALS := $(if $(filter latency burst,$(or $(ONLY),latency)),prefect dbos)
bench: venv $(foreach side,$(AIRFLOWS) $(RIVALS),.venvs/$(side)/.baseline)
	@$(if $(AIRFLOWS),$(INSTALL) --no-build-isolation --reinstall --python .venvs/installed-$(AIRFLOW) .)
	@$(VENV)/bin/python -m compileall -q */src
	@$(VENV)/bin/python -m webhooks_devel.benchmarks $(ONLY)

check: venv
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	MYPYPATH=$(EXAMPLES):$(EXAMPLES)/$(AIRFLOW) $(VENV)/bin/mypy $(wildcard $(EXAMPLES)/*.py $(EXAMPLES)/$(AIRFLOW)/*.py)
	$(VENV)/bin/lint-imports

# ARGS=--upgrade moves every pin forward.
pins: $(UV)
	$(COMPILE) $(ARGS) $(PINS)/3.3.in -o $(PINS)/3.3.txt
	$(COMPILE) $(ARGS) $(PINS)/3.4.in -o $(PINS)/3.4.txt --override $(PINS)/3.4.overrides
	$(COMPILE) $(ARGS) $(PINS)/mariadb.in -o $(PINS)/mariadb.txt
	$(COMPILE) $(ARGS) $(PINS)/prefect.in -o $(PINS)/prefect.txt
	$(COMPILE) $(ARGS) $(PINS)/dbos.in -o $(PINS)/dbos.txt

# After adding a seam or moving Airflow's pins. One line after the other, as both write the same file.
digests: .venvs/3.3/.ready .venvs/3.4/.ready
	.venvs/3.3/bin/python -m webhooks_devel.seam_digests
	.venvs/3.4/bin/python -m webhooks_devel.seam_digests

$(UV):
	$(PYTHON) -m venv .venvs/uv
	.venvs/uv/bin/pip install --quiet uv==0.14.0

.venvs/%/.ready: $(PINS)/%.txt pyproject.toml | $(UV)
	test -x $(@D)/bin/python || $(UV) venv --quiet --python .venvs/uv/bin/python $(@D)
	$(INSTALL) --python $(@D) -r $<
	$(UV) pip install --quiet --no-deps --no-build-isolation --python $(@D) --editable .
	echo "$(CURDIR)/devel-common/src" > "$$(echo $(@D)/lib/python*/site-packages)/webhooks_devel.pth"
	touch $@

.venvs/%/.mariadb: $(PINS)/mariadb.txt .venvs/%/.ready
	$(INSTALL) --python $(@D) -r $<
	touch $@

.venvs/fab/.installed: $(PINS)/fab.txt | $(VENV)/.ready
	rm -rf $(@D)
	$(INSTALL) --python $(VENV) --target $(@D) -r $<
	touch $@

# What the benchmarks compare with: the same Airflow alone, with our wheel, with the other webhook provider, Prefect and DBOS.
.venvs/stock-%/.baseline: $(PINS)/%.txt | $(UV)
	$(BASELINE)

.venvs/installed-%/.baseline: $(PINS)/%.txt | $(UV)
	$(BASELINE)

.venvs/peer-%/.baseline: $(PINS)/%.txt $(PINS)/peer.txt | $(UV)
	$(BASELINE)

.venvs/prefect/.baseline: $(PINS)/prefect.txt | $(UV)
	$(BASELINE)

.venvs/dbos/.baseline: $(PINS)/dbos.txt | $(UV)
	$(BASELINE)
