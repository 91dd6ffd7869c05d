PYTHON ?= python3
BIN := .venv/bin
# One more than two cores, since tests often wait: for a scheduler, a time limit or a lost node.
WORKERS ?= 3
PYTEST := $(BIN)/pytest --numprocesses=$(WORKERS) --dist=loadgroup

.PHONY: install demo docs lint test quick bench gpu-check examples containers guides lowest

# Compiling is what pip does for a wheel. Without it, every start may compile the sources again.
install: .venv/installed
	@$(BIN)/python -m compileall -q hpcdl tests/startup tests/numpy_framework.py

# A .venv that exists keeps its Python. Making it again with another would mix the two.
.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	@$(BIN)/python -m compileall -qq -j0 .venv/lib || true  # some packages ship files that are not Python 3
	@touch $@

demo: install
	$(BIN)/hpcdl run workflows/climate_forecast/workflow.yaml

# Rewrites the tables of keys in docs/reference from the descriptions in hpcdl/spec.
docs: install
	$(BIN)/python docs/key_tables.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint .peers/apptainer
	$(PYTEST)

quick: lint
	$(PYTEST) -m 'not slow'

# Rewrites the table in docs/benchmarks.md, which takes hours. ONLY="name ..." reruns some.
bench: install
	$(BIN)/python -m benchmarks $(ONLY)

# Trains, resumes and predicts on this machine's GPUs, and times a step. It uses $(PYTHON) with its own PyTorch.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

# Runs the PyTorch and Horovod examples, each in an environment of its own. Needs micromamba.
examples: install .peers/pytorch/installed .peers/horovod
	HPCDL_TEST_PYTORCH="$(CURDIR)/.peers/pytorch" HPCDL_TEST_HOROVOD="$(CURDIR)/.peers/horovod" $(BIN)/pytest tests/scripts/test_examples.py

# Trains on the test Slurm inside an Apptainer image that has another Python and no hpcdl. Needs micromamba.
containers: install .peers/torch.sif
	HPCDL_TEST_TORCH_IMAGE="$(CURDIR)/.peers/torch.sif" $(BIN)/pytest tests/sites/test_software_trainings.py

# Follows the tutorial and the how-tos from a wheel, in a fresh environment. An extra is added only for the pages that name it.
FRESH ?= $(CURDIR)/.peers/fresh
FOLLOW = HPCDL_TEST_INSTALLATION="$(FRESH)" $(BIN)/pytest tests/test_guides.py
guides: install .peers/apptainer
	$(PYTHON) -m venv --clear "$(FRESH)"
	"$(FRESH)/bin/pip" wheel --quiet --no-deps --wheel-dir "$(FRESH)" .
	"$(FRESH)/bin/pip" install --quiet "$(FRESH)"/hpcdl-*.whl
	$(FOLLOW) -k 'keras or container'
	"$(FRESH)/bin/pip" install --quiet "$$(echo "$(FRESH)"/hpcdl-*.whl)[torch]" torch==2.13.0
	$(FOLLOW) -k 'not (keras or container or graphs)'
	"$(FRESH)/bin/pip" install --quiet "$$(echo "$(FRESH)"/hpcdl-*.whl)[atoms]"
	$(FOLLOW) -k graphs

# Installs the lowest versions that pyproject.toml allows, and runs the demo and the readers' tests on them.
lowest:
	rm -rf .peers/lowest/demo
	$(PYTHON) -m venv .peers/lowest
	$(PYTHON) tests/lowest_versions.py > .peers/lowest/pins.txt
	.peers/lowest/bin/python -m pip install --quiet --constraint .peers/lowest/pins.txt --editable '.[examples]' pytest pytest-timeout pytest-xdist hypothesis
	.peers/lowest/bin/hpcdl run workflows/climate_forecast/workflow.yaml --dir .peers/lowest/demo
	.peers/lowest/bin/pytest tests/data/test_readers.py tests/data/test_text.py

# Without it, the tests of real containers skip.
.peers/apptainer:
	-command -v apptainer || micromamba create -qy -p "$(CURDIR)/$@" -c conda-forge apptainer

.peers/torch.sif: | install .peers/apptainer
	micromamba create -qy -p "$(CURDIR)/.peers/torch-env" -c conda-forge python=3.12 pytorch-cpu "libblas=*=*openblas" numpy h5py python-xxhash pydantic pyzmq psutil
	$(BIN)/python tests/images.py .peers/torch-env $@

.peers/pytorch/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==2.13.0 numpy
	@touch $@

.peers/horovod:
	micromamba create -qy -p "$(CURDIR)/$@" -c conda-forge horovod=0.28.1 "tensorflow=2.15.*=cpu*"
