PYTHON ?= python3
VENV ?= .venv
PEERS := .venv-peers
OLD_ZARR := .venv-zarr2
TFDS := .venv-tfds
WEED := .seaweedfs/bin/weed
BIN := $(VENV)/bin
# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
.PHONY: demo test environments docs lint test-peers test-cluster fuzz bench clean

demo: $(VENV)/.installed
	mkdir -p demo
	$(BIN)/rlstats inspect sample_data/pendulum.hdf5
	$(BIN)/rlstats fit sample_data/pendulum.hdf5 -o demo/stats.json --quantiles --force
	$(BIN)/rlstats apply sample_data/pendulum.hdf5 --stats demo/stats.json -o demo/pendulum.hdf5 --force

test: $(VENV)/.test-tools $(WEED)
	$(BIN)/pytest -n auto --dist worksteal $(TESTS)

# All that the checks need. With -j they install side by side.
environments: $(VENV)/.test-tools $(PEERS)/.installed $(OLD_ZARR)/.installed $(TFDS)/.installed $(WEED)

docs: $(VENV)/.doc-tools
	$(BIN)/mkdocs build --quiet

lint: $(VENV)/.test-tools $(PEERS)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(PEERS)/bin/mypy
	$(BIN)/lint-imports

test-peers: $(VENV)/.test-tools $(PEERS)/.installed $(OLD_ZARR)/.installed $(TFDS)/.installed $(WEED)
	$(PEERS)/bin/pytest -n 2 --dist loadfile tests/peers --no-skips

test-cluster: $(VENV)/.test-tools
	tests/cluster/run $(BIN)/pytest tests/cluster

fuzz: $(VENV)/.test-tools
	RLSTATS_FUZZ_EXAMPLES=50000 RLSTATS_FUZZ=50 RLSTATS_FUZZ_FILES=600 $(BIN)/pytest -n auto \
		tests/formats/test_stats_file.py tests/index/test_damage.py tests/storage/test_whole_space.py

bench: $(WEED) $(PEERS)/.installed $(TFDS)/.installed
	$(PEERS)/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) $(PEERS) $(OLD_ZARR) $(TFDS) .seaweedfs demo dist site benchmarks/data

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.test-tools: $(VENV)/.installed tests/requirements/test.txt
	$(BIN)/python -m pip install --quiet --editable '.[all]' -r tests/requirements/test.txt
	touch $@

$(VENV)/.doc-tools: $(VENV)/.test-tools tests/requirements/docs.txt
	$(BIN)/python -m pip install --quiet -r tests/requirements/docs.txt
	touch $@

# Apart from the main environment: the peers are large, and two MPI libraries cannot share one.
$(PEERS)/.installed: pyproject.toml $(wildcard tests/requirements/peers*.txt)
	test -x $(PEERS)/bin/python || $(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --no-compile torch==2.13.0
	$(PEERS)/bin/python -m pip install --quiet --no-compile --editable '.[all]' -r tests/requirements/peers.txt
	$(PEERS)/bin/python -m pip install --quiet --no-deps -r tests/requirements/peers-no-deps.txt
	touch $@

# What diffusion-policy and UMI read their replay buffers with.
$(OLD_ZARR)/.installed:
	$(PYTHON) -m venv $(OLD_ZARR)
	$(OLD_ZARR)/bin/python -m pip install --quiet 'zarr<3' 'numcodecs<0.16'
	touch $@

# The owner of the RLDS files. TensorFlow has pins of its own.
$(TFDS)/.installed: tests/requirements/tfds.txt
	test -x $(TFDS)/bin/python || $(PYTHON) -m venv $(TFDS)
	$(TFDS)/bin/python -m pip install --quiet --no-compile -r $<
	touch $@

# A real S3 server. The tests that need it are skipped without it.
$(WEED):
	-micromamba create --yes --quiet --prefix ./.seaweedfs --override-channels -c conda-forge seaweedfs
