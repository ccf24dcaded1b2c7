"""Many architectures, in each layout, against PEFT's and mlx-lm's own merges."""

import pytest

import mlxkernels as mk

pytest.importorskip("torch")
pytest.importorskip("peft")
from tests.merging import sweep

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

DENSE = """llama mistral qwen2 qwen3 gemma gemma2 gemma3_text gemma4_text cohere olmo2 granite phi
    opt bloom gptj gpt_neox gpt_neo starcoder2 stablelm exaone nemotron bert bart ctrl biogpt
    moshi"""
CONV1D_AND_FUSED = "gpt2 openai-gpt gpt_bigcode phi3 glm falcon mpt codegen hrm_text"
EXPERTS = """mixtral qwen2_moe qwen3_moe olmoe phimoe granitemoe gpt_oss llama4 aria_text ergo
    deepseek_v3 deepseek_v4 glm4_moe glm4_moe_lite ernie4_5_moe minimax_m2 afmoe laguna hy_v3
    sarvam_moe"""
HYBRIDS = """qwen3_5_text qwen3_next jamba mamba falcon_mamba nemotron_h lfm2 lfm2_moe bamba
    olmo_hybrid bailing_hybrid zamba2"""
TOWERS = """gemma3 llava paligemma mistral3 qwen2_vl qwen3_vl qwen3_vl_moe qwen3_5 mllama idefics3
    aria blip"""
# The seed also sets the MLP's width: 0 and 1 each make one of its matrices square.
CASES = [
    (name, seed)
    for names, seeds in [(DENSE, [0]), (CONV1D_AND_FUSED, [0]), (EXPERTS, [0]), (HYBRIDS, [1])]
    for name in names.split()
    for seed in seeds
]
CASES += [(name, 2) for name in TOWERS.split()]
CASES += [(name, 1) for name in ("gpt2", "mixtral", "gpt_oss", "llama4", "aria_text", "gemma3")]
QUICK = [("gpt2", 0), ("llama4", 0), ("gpt_neox", 0), ("gemma3", 1), ("qwen3_vl_moe", 2)]
QUICK += [("moshi", 0)]
# transformers rewrites these families' files in ways that the merge does not follow.
REFUSED_AS_PUBLISHED = {"ergo", "hrm_text", "sarvam_moe"}


def may_be_refused(name, route, cause):
    if name in ("bert", "bart", "blip") and "untie" in cause:
        return "Keep the adapter unmerged" in cause
    if route == "converted":  # mlx-lm drops the towers
        return sweep.IN_A_TOWER.search(cause) and "merge into the original" in cause
    if name == "zamba2":  # its shared layer is stored once, and adapted at each use
        return "merge with the library that trained the adapter" in cause
    # The route "as-modules" shows that this advice works.
    is_listed = route == "published" and name in REFUSED_AS_PUBLISHED
    return is_listed and "save_original_format=False" in cause


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param(*case, marks=pytest.mark.libraries if case in QUICK else pytest.mark.full)
        for case in CASES
    ],
)
def test_each_merge_is_right_or_says_what_to_do(tmp_path, record_property, name, seed):
    routes = sweep.prepare(name, seed, tmp_path)
    assert "as-modules" in routes
    for route in routes:
        try:
            report, wrong = sweep.merge(tmp_path, route)
        except mk.MergeError as error:
            if not may_be_refused(name, route, error.cause):
                raise
            record_property(route, "refused")
            continue
        assert not wrong, route
        record_property(route, "equal")
        base, _, judge = sweep.ROUTES[route]
        assert judge in report.libraries
        if base == "converted":
            loads = sweep.read("transformers", report.folder) is not None
            assert loads == ("transformers" in report.libraries), route
        elif route == "published" and "mlx-published" in routes:
            loads = sweep.read("mlx-lm", report.folder) is not None
            assert loads == ("mlx-lm" in report.libraries), route
