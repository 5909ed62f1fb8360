PYTHON ?= python3
VENV ?= .venv
PEERS := .venv-peers
OLD_ZARR := .venv-zarr2
TFDS := .venv-tfds
LEROBOT := .venv-lerobot
OLD_LEROBOT := .venv-lerobot-v2
NEWEST := .venv-newest
NEWEST_PYTHON := .python-newest/bin/python
WEED := .seaweedfs/bin/weed
BIN := $(VENV)/bin
# The demo installs with pip, as a user would. The checks use uv, which takes a fraction of the time.
INSTALL = $(BIN)/uv pip install --quiet --python $(@D)
CREATE = $(BIN)/uv venv --quiet --allow-existing $(@D) --python
FROM_CONDA_FORGE := micromamba create --yes --quiet --override-channels -c conda-forge --prefix
PYTEST := pytest -n auto --dist worksteal
# These start a server, ranks or a process for each case, or fail each write of a command in turn.
SLOW_TESTS := tests/remote tests/test_docs.py tests/parallel/test_mpich.py tests/index/test_faults.py \
	$(addprefix tests/pipelines/,fit/test_interruptions.py apply/test_faults.py apply/test_mpich.py)
# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
.PHONY: demo test test-slow environments docs lint test-peers test-newest test-bounds test-cluster fuzz mutate bench clean

demo: $(VENV)/.installed
	mkdir -p demo
	$(BIN)/rlstats inspect sample_data/pendulum.hdf5
	$(BIN)/rlstats fit sample_data/pendulum.hdf5 -o demo/stats.json --quantiles --force
	$(BIN)/rlstats apply sample_data/pendulum.hdf5 --stats demo/stats.json -o demo/pendulum.hdf5 --force
	$(BIN)/rlstats report sample_data/arm --images -o demo/report.html --force
	$(BIN)/rlstats copy sample_data/arm --exclude-episodes 7,12,16 --trim-idle -o demo/clean --force
	@echo "Open demo/report.html to see why the episodes 7, 12 and 16 were left out of demo/clean."

test: $(VENV)/.test-tools
	$(BIN)/$(PYTEST) $(addprefix --ignore=,$(SLOW_TESTS)) $(TESTS)

test-slow: $(VENV)/.test-tools $(WEED)
	$(BIN)/$(PYTEST) $(SLOW_TESTS)

# All that the checks need. With -j they install side by side.
environments: $(VENV)/.doc-tools $(WEED) $(NEWEST_PYTHON) \
	$(addsuffix /.installed,$(PEERS) $(OLD_ZARR) $(TFDS) $(LEROBOT) $(OLD_LEROBOT))

docs: $(VENV)/.doc-tools
	$(BIN)/mkdocs build --quiet

lint: $(VENV)/.test-tools $(PEERS)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(PEERS)/bin/mypy
	$(BIN)/lint-imports

test-peers: environments
	$(PEERS)/bin/pytest -n 2 --dist worksteal tests/peers --no-skips

# Later Pythons get later NumPy, h5py and zarr. These tests are the ones that touch them, and every example.
test-newest: $(VENV)/.uv $(NEWEST_PYTHON)
	$(BIN)/uv venv --quiet --clear $(NEWEST) --python $(NEWEST_PYTHON)
	$(BIN)/uv build --quiet --wheel --clear --python $(NEWEST) --out-dir $(NEWEST)/dist
	$(BIN)/uv pip install --quiet --python $(NEWEST) "$$(echo $(NEWEST)/dist/*.whl)[all]" -r tests/requirements/test.txt
	$(NEWEST)/bin/$(PYTEST) tests/storage tests/kernels tests/stats tests/test_docs.py \
		$(addprefix tests/pipelines/apply/test_,hdf5.py zarr.py values.py)

# A kernel that reads outside its arrays gives no error unless it is compiled to check.
test-bounds: $(VENV)/.test-tools
	NUMBA_BOUNDSCHECK=1 RLSTATS_LAW_SEEDS=100:119 $(BIN)/pytest tests/laws

test-cluster: $(VENV)/.test-tools
	tests/cluster/run $(BIN)/pytest tests/cluster

fuzz: $(VENV)/.test-tools
	RLSTATS_FUZZ_EXAMPLES=50000 RLSTATS_FUZZ=50 RLSTATS_FUZZ_FILES=600 $(BIN)/pytest -n auto \
		tests/formats/test_stats_file.py tests/index/test_damage.py tests/storage/test_whole_space.py
	RLSTATS_LAW_SEEDS=1000:4000 $(BIN)/$(PYTEST) tests/laws

mutate: $(VENV)/.test-tools $(WEED)
	$(BIN)/python tests/mutate.py $(ARGS)

bench: $(WEED) $(PEERS)/.installed $(TFDS)/.installed $(LEROBOT)/.installed
	$(PEERS)/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) $(PEERS) $(OLD_ZARR) $(TFDS) $(LEROBOT) $(OLD_LEROBOT) $(NEWEST)
	rm -rf .python-newest .seaweedfs demo dist site benchmarks/data

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[report]'
	touch $@

$(VENV)/.uv: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet uv
	touch $@

$(VENV)/.test-tools: $(VENV)/.uv tests/requirements/test.txt
	$(INSTALL) --editable '.[all]' -r tests/requirements/test.txt
	touch $@

$(VENV)/.doc-tools: $(VENV)/.test-tools tests/requirements/docs.txt
	$(INSTALL) -r tests/requirements/docs.txt
	touch $@

# Apart from the main environment: the peers are large, and two MPI libraries cannot share one.
# torch comes through pip, whose settings may point at a build without CUDA.
$(PEERS)/.installed: $(VENV)/.uv $(wildcard tests/requirements/peers*.txt)
	$(CREATE) $(BIN)/python
	$(BIN)/python -m pip --python $(PEERS) install --quiet --no-compile --no-deps torch==2.13.0
	$(INSTALL) torch==2.13.0 --editable '.[all]' -r tests/requirements/peers.txt
	$(INSTALL) --no-deps -r tests/requirements/peers-no-deps.txt
	touch $@

# What diffusion-policy and UMI read their replay buffers with.
$(OLD_ZARR)/.installed: | $(VENV)/.uv
	$(CREATE) $(BIN)/python
	$(INSTALL) 'zarr<3' 'numcodecs<0.16'
	touch $@

# The owner of the RLDS files. TensorFlow has pins of its own.
$(TFDS)/.installed: tests/requirements/tfds.txt | $(VENV)/.uv
	$(CREATE) $(BIN)/python
	$(INSTALL) -r $<
	touch $@

# A real S3 server. The tests that need it are skipped without it.
$(WEED):
	-$(FROM_CONDA_FORGE) ./.seaweedfs seaweedfs

# The newest that numba supports. After the server, since micromamba locks its cache.
$(NEWEST_PYTHON): | $(WEED)
	$(FROM_CONDA_FORGE) ./.python-newest python=3.14

# The newest LeRobot needs Python 3.12. conda-forge builds torch, torchvision and torchcodec without CUDA, which
# saves 3 GB of downloads. On Arm, the requirements name wheels that have none.
$(LEROBOT)/bin/python: | $(NEWEST_PYTHON)
	$(FROM_CONDA_FORGE) $(abspath $(LEROBOT)) python=3.12 \
		$(if $(filter x86_64,$(shell uname -m)),'pytorch=*=cpu_generic*' 'torchvision=*=cpu*' 'torchcodec=*=cpu*')

$(LEROBOT)/.installed: tests/requirements/lerobot.txt | $(VENV)/.uv $(LEROBOT)/bin/python
	$(INSTALL) -r $<
	touch $@

# A LeRobot that reads the format v2.1. It takes torch and all else that it can from the newest.
$(OLD_LEROBOT)/.installed: tests/requirements/lerobot-v2.txt | $(LEROBOT)/.installed
	$(CREATE) $(LEROBOT)/bin/python --system-site-packages
	$(INSTALL) --no-deps -r $<
	touch $@
