"""llama.cpp as a peer, on the very weights of `example.of_shape`."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlxkernels.bench.generation import Speeds
from mlxkernels.bench.harness import require
from mlxkernels.core import environment
from mlxkernels.core.arrays import HostArray, to_numpy

# llama.cpp's name for each part of a layer.
_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}


class Llama:
    """Writes the model to a GGUF file in `folder`, and loads that on the CPU."""

    def __init__(self, model: Any, folder: Path, context: int) -> None:
        self._library = require("llama_cpp")
        path, threads = folder / "model.gguf", environment.threads()
        _write(model, path)
        self._words = model.get("language_model", model).args.vocab_size
        self._llama = self._library.Llama(
            str(path),
            n_ctx=context,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=True,  # as in llama.cpp's own programs
            verbose=False,
        )

    def last_logits(self, prompt: Sequence[int]) -> HostArray:
        self._start(prompt)
        return self._logits().copy()

    def generate(self, prompt: Sequence[int], steps: int) -> Speeds:
        start = time.perf_counter()
        self._start(prompt)
        token, first = int(self._logits().argmax()), time.perf_counter()
        for _ in range(steps):
            self._llama.eval([token])
            token = int(self._logits().argmax())
        return Speeds(len(prompt) / (first - start), steps / (time.perf_counter() - first))

    def _start(self, prompt: Sequence[int]) -> None:
        self._library.llama_memory_clear(self._library.llama_get_memory(self._llama.ctx), True)
        self._llama.reset()
        self._llama.eval(prompt)

    def _logits(self) -> HostArray:
        address = self._library.llama_get_logits_ith(self._llama.ctx, -1)
        return np.ctypeslib.as_array(address, (self._words,))


def _write(model: Any, path: Path) -> None:
    gguf, model = require("gguf"), model.get("language_model", model)
    args, architecture = model.args, "llama" if model.model_type == "llama" else "qwen35"
    writer = gguf.GGUFWriter(path, architecture)
    counts = {
        "vocab_size": args.vocab_size,
        "block_count": args.num_hidden_layers,
        "context_length": args.max_position_embeddings,
        "embedding_length": args.hidden_size,
        "feed_forward_length": args.intermediate_size,
        "attention.head_count": args.num_attention_heads,
        "attention.head_count_kv": args.num_key_value_heads,
        "attention.key_length": args.head_dim,
        "attention.value_length": args.head_dim,
        "rope.dimension_count": int(args.head_dim * getattr(args, "partial_rotary_factor", 1)),
    }
    if architecture == "qwen35":
        writer.add_rope_dimension_sections([*args.rope_parameters["mrope_section"], 0])
        counts |= {
            "ssm.conv_kernel": args.linear_conv_kernel_dim,
            "ssm.inner_size": args.linear_num_value_heads * args.linear_value_head_dim,
            "ssm.state_size": args.linear_key_head_dim,
            "ssm.time_step_rank": args.linear_num_value_heads,
            "ssm.group_count": args.linear_num_key_heads,
        }
    for key, count in counts.items():
        writer.add_uint32(f"{architecture}.{key}", count)
    writer.add_layer_norm_rms_eps(args.rms_norm_eps)
    writer.add_rope_freq_base(args.rope_theta)
    writer.add_tokenizer_model("none")
    for name, tensor, kind in _tensors(model.model):
        if architecture == "llama":
            name = name.replace("post_attention_norm", "ffn_norm")
            if name.endswith(("attn_q.weight", "attn_k.weight")):  # its RoPE pairs neighbours
                halves = tensor.reshape(-1, 2, args.head_dim // 2, tensor.shape[1])
                tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        writer.add_tensor(name, tensor, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(body: Any) -> Iterator[tuple[str, HostArray, str]]:
    yield "token_embd.weight", *_stored(body.embed_tokens)
    yield "output_norm.weight", *_stored(body.norm)
    for index, layer in enumerate(body.layers):
        for name, part in layer.named_modules():
            if name in _NAMES:
                yield f"blk.{index}.{_NAMES[name]}.weight", *_stored(part)
            if "A_log" in part:
                yield f"blk.{index}.ssm_a", -np.exp(to_numpy(part.A_log)), "F32"
                yield f"blk.{index}.ssm_dt.bias", to_numpy(part.dt_bias).astype(np.float32), "F32"


def _stored(part: Any) -> tuple[HostArray, str]:
    """A module's weight as llama.cpp keeps it, and the name of that type."""
    weight = to_numpy(part.weight)
    if weight.ndim != 2:
        return weight.astype(np.float32).squeeze(), "F32"
    if "scales" not in part:
        return weight.view(np.uint8), "BF16"
    # A block is a float16 scale and 16 bytes. Byte i holds codes i and i + 16.
    pairs = weight.view(np.uint8).reshape(len(weight), -1, 2, 8)
    codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(weight), -1, 2, 16)
    scales = np.repeat(to_numpy(part.scales).astype(np.float16), 2, axis=1)[..., None]
    blocks = np.concatenate([scales.view(np.uint8), codes[:, :, 0] | codes[:, :, 1] << 4], axis=2)
    return blocks.reshape(len(weight), -1), "Q4_0"
