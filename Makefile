# PYTHON=... names the interpreter for a new .venv. Without it, scripts/find-python looks for one.
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal
ON_LINUX = $(filter Linux,$(shell uname))
# A Mac has MLX without `cpu`, and the demo needs no JAX there.
ifeq ($(shell uname),Darwin)
EXTRAS_lm := lm
else
EXTRAS_lm := cpu,lm
endif
EXTRAS_dev := cpu,lm,dev
EXTRAS_vlm := cpu,vlm
EXTRAS_nvrtc := nvrtc
EXTRAS_bench := cpu,lm,bench

.PHONY: demo test test-kernels test-apple-compiler test-libraries test-release test-releases test-full test-sanitize test-install wheels notebooks lint bench always

demo: .venv/.lm
	$(BIN)/mlxkernels demo $(ARGS)

test: .venv/.dev
	$(PYTEST) -m "not full and not notebook and not all_kernels and not libraries" $(ARGS)

# The rest of the simulators' tests, and the generated code. NVIDIA's compiler needs Linux.
test-kernels: .venv/.dev $(if $(ON_LINUX),.venv/.nvrtc)
	$(PYTEST) -m "not full and all_kernels" $(if $(ON_LINUX),--require-nvrtc) $(ARGS)

# Every Metal kernel under Apple's compiler. It needs Xcode 26.2 or newer, and no GPU.
test-apple-compiler: .venv/.dev
	$(BIN)/python -m pytest tests/metal/test_apple_compiler.py --require-xcrun $(ARGS)

# The longer tests beside mlx-vlm, mlx-lm and PEFT.
test-libraries: .venv/.dev .venv/.vlm
	$(PYTEST) -m "not full and libraries" $(ARGS)

# The patch on one release of mlx-lm, as in `make test-release MLX_LM=mlx-lm==VERSION`.
MLX_LM := mlx-lm
test-release: .venv/.dev
	rm -rf .venv/release
	$(BIN)/python -m pip install --quiet --no-deps --target .venv/release "$(MLX_LM)"
	PYTHONPATH=.venv/release $(PYTEST) -m "not full and not libraries" tests/lm $(ARGS)
	PYTHONPATH=.venv/release $(PYTEST) -m "not full" tests/lm/cache tests/lm/speculation tests/lm/serving $(ARGS)

test-releases: .venv/.dev
	for version in $$($(BIN)/python -c 'from mlxkernels.core.versions import TESTED; print(*TESTED["mlx-lm"])'); \
	do $(MAKE) test-release MLX_LM=mlx-lm==$$version || exit; done

test-full: .venv/.dev .venv/.vlm
	$(PYTEST) $(ARGS)

# The C++ kernels under AddressSanitizer and UBSan, on Linux with GCC. XLA needs libstdc++ loaded too.
test-sanitize: .venv/.dev
	CXX="'$(CURDIR)/scripts/compile-for-sanitizers' -g1 -fsanitize=address,undefined -fno-sanitize-recover=all" \
	ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	$(PYTEST) -k "jax-native-mlx or test_replay.py or test_changes.py" -m "not full" $(ARGS)

test-install:
	.ci/install

wheels: .venv/.dev
	scripts/make-wheels $(BIN)/python

notebooks: .venv/.dev
	$(PYTEST) -m notebook $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.bench
	$(BIN)/mlxkernels bench $(ARGS)

# The script runs every time, but this file changes only when .venv is made anew.
.venv/pyvenv.cfg: always
	@scripts/ensure-venv

# One stamp for each extra. On macOS `cpu` adds only JAX: MLX keeps its Metal build.
.venv/.lm .venv/.dev .venv/.bench .venv/.nvrtc .venv/.vlm: .venv/.%: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS_$*)]"
	touch $@
