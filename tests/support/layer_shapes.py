"""The layer ops at the sizes of real models."""

_KDA = {"Hk": 32, "Hv": 32, "Dk": 128, "Dv": 128}
REAL = {
    "qwen3_5": {"Hk": 16, "Hv": 32, "Dk": 128, "Dv": 128},
    "kimi_linear": _KDA,
    "mamba2": {"H": 80, "P": 64, "G": 1, "N": 128},
    "mamba convolution": {"D": 5120},
    "mamba scan": {"D": 5120, "N": 16},
    "lfm2": {"D": 2048},
    "lightning": {"H": 16, "D": 128, "groups": 4, "dims": 64},
}
ONLY_STEPS = ["lfm2", "lightning"]  # their longer calls run in parts
MORE = {
    "qwen3_next": REAL["qwen3_5"],
    "olmo_hybrid": {"Hk": 30, "Hv": 30, "Dk": 96, "Dv": 192},
    "kimi_k3": _KDA,
    "nemotron_h": {"H": 128, "P": 80, "G": 8, "N": 128, "norm_groups": 8},
    "falcon_h1": {"H": 32, "P": 128, "G": 2, "N": 256},
    "jamba scan": {"D": 8192, "N": 16},
    "plamo2 convolution": {"D": 4096, "heads": 32},
    "plamo2 scan": {"D": 4096, "heads": 32, "N": 64},
}
