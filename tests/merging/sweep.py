"""One seeded case for an architecture: bases in each layout, adapters, and the right results.

PEFT's `merge_and_unload` gives the result for its adapter, and mlx-lm's `fuse` for its own. The
libraries load and judge each result, so nothing here knows how tensors are named or laid out.
"""

import json
import random
import re
import shutil

import mlx.core as mx
import numpy as np
import peft
import torch
import transformers
from mlx.utils import tree_flatten, tree_map, tree_unflatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_config, load_model

import mlxkernels as mk
from tests.merging import architectures

# For each route: the base, the adapter, and the library that judges the result.
ROUTES = {
    "published": ("published", "peft", "transformers"),
    "as-modules": ("as-modules", "peft", "transformers"),
    "converted": ("converted", "peft", "mlx-lm"),
    "mlx-published": ("published", "mlx", "mlx-lm"),
    "mlx-converted": ("converted", "mlx", "mlx-lm"),
}
IN_A_TOWER = re.compile(r"vis(ion|ual)|projector|audio")
_LINEAR = torch.nn.Linear, transformers.pytorch_utils.Conv1D
_CONVOLUTIONS = torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d


def lora_options(model, rng):
    """Every linear layer and stack of experts is adapted. The seed chooses the rest."""
    modules = dict(model.named_modules())
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    is_mamba = any(hasattr(module, "A_log") for module in modules.values())  # PEFT bars out_proj

    def names(is_wanted):
        return [name for name, module in modules.items() if is_wanted(module)]

    targets = names(lambda m: type(m) in _LINEAR and m is not head)
    targets = [name for name in targets if not (is_mamba and name.endswith("out_proj"))]
    experts = [name for name, x in model.named_parameters() if x.ndim == 3 and "experts." in name]
    options = {"r": 2, "lora_alpha": 3, "use_rslora": rng.random() < 0.3}
    options["use_dora"] = not experts and rng.random() < 0.3
    ends = rng.choice(["neither", "adapted head", "adapted embedding", "saved head"])
    saved = names(lambda m: m is head) if ends == "saved head" else []
    if ends.startswith("adapted"):
        targets += names(lambda m: m is (head if ends == "adapted head" else embedding))
    if rng.random() < 0.5:
        norms = names(lambda m: type(m).__name__.endswith("Norm") and list(m.parameters()))
        saved += norms
    if rng.random() < 0.5:
        targets += names(lambda m: type(m) in _CONVOLUTIONS and m.groups == 1)
    if rng.random() < 0.5:
        targets, saved = ([x for x in xs if not IN_A_TOWER.search(x)] for xs in (targets, saved))
    return options | {
        "target_modules": targets,
        "target_parameters": experts or None,
        "modules_to_save": saved or None,
    }


def prepare(model_type, seed, folder):
    """Writes the case into `folder`, and returns the routes that the libraries can judge."""
    rng = random.Random(f"{model_type} {seed}")
    torch.manual_seed(seed)
    mx.random.seed(seed)
    model = architectures.build(model_type, width=(32, 16, 24)[seed % 3], tied=rng.random() < 0.5)
    architectures.save_as_published(model, folder / "published")
    model.save_pretrained(folder / "as-modules", save_original_format=False)
    original = {name: x.clone() for name, x in model.state_dict().items()}
    routes = [
        route
        for route in ("published", "as-modules")
        if not differences(read("transformers", folder / route), original)
    ]

    head = model.get_output_embeddings()
    model = peft.get_peft_model(model, peft.LoraConfig(**lora_options(model, rng)))
    with torch.no_grad():
        for x in model.parameters():
            if x.requires_grad:
                x += 0.1 * torch.randn_like(x)
    model.save_pretrained(folder / "peft", save_embedding_layers=False)
    if head is not None:  # PEFT's merge would change both ends of a tied weight, unlike training
        head.weight = torch.nn.Parameter(head.weight.clone())
    model = model.merge_and_unload()
    _save_expected(folder / "peft-transformers", model.state_dict())
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if head is not None and torch.equal(head.weight, embedding.weight):
        head.weight = embedding.weight  # transformers would save the copy as an untied head
    elif head is not None:
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False
    architectures.save_as_published(model, folder / "merged")

    if (weights := read("mlx-lm", folder / "published")) is None:
        return routes
    (folder / "converted").mkdir()
    shutil.copy(folder / "published" / "config.json", folder / "converted")
    mx.save_safetensors(folder / "converted" / "model.safetensors", weights, {"format": "mlx"})
    if (expected := read("mlx-lm", folder / "merged")) is not None:
        _save_expected(folder / "peft-mlx-lm", expected)
        routes.append("converted")
    prepare_mlx_adapter(folder)
    return [*routes, "mlx-published", "mlx-converted"]


def prepare_mlx_adapter(folder):
    model = _in_mlx_lm(folder / "published")
    options = {"rank": 2, "scale": 1.5, "dropout": 0.0}
    model.freeze()
    linear_to_lora_layers(model, len(model.layers), options)
    trained = tree_map(lambda x: 0.1 * mx.random.normal(x.shape), model.trainable_parameters())
    trained = {name: x for name, x in tree_flatten(trained) if ".lora_" in name}
    model.load_weights(list(trained.items()), strict=False)
    (folder / "mlx").mkdir()
    mx.save_safetensors(folder / "mlx" / "adapters.safetensors", trained)
    config = {"lora_parameters": options, "num_layers": len(model.layers)}
    (folder / "mlx" / "adapter_config.json").write_text(json.dumps(config))
    fused = [(name, m.fuse()) for name, m in model.named_modules() if hasattr(m, "fuse")]
    model.update_modules(tree_unflatten(fused))
    _save_expected(folder / "mlx-mlx-lm", dict(tree_flatten(model.parameters())))


def _save_expected(path, weights):
    np.savez(path, **{name: np.asarray(x) for name, x in weights.items()})


def _in_mlx_lm(folder):
    return load_model(folder, model_config=architectures.as_mlx_lm_needs(load_config(folder)))[0]


def read(library, folder):
    """The weights as that library's model holds them, or None if it cannot load them all."""
    try:
        if library == "mlx-lm":
            return dict(tree_flatten(_in_mlx_lm(folder).parameters()))
        model_type = json.loads((folder / "config.json").read_text())["model_type"]
        auto = architectures.auto_class(model_type)
        model, problems = auto.from_pretrained(folder, output_loading_info=True)
    except (Exception, SystemExit):  # the libraries fail in many ways on what they do not support
        return None
    return None if problems["missing_keys"] else model.state_dict()


def differences(got, expected):
    if got is None:
        return ["it does not load"]
    return [
        name
        for name, x in expected.items()
        if name not in got
        or tuple(got[name].shape) != tuple(x.shape)
        or not np.allclose(np.asarray(got[name]), np.asarray(x), rtol=1e-4, atol=1e-5)
    ]


def merge(folder, route):
    """Returns the report, and the weights that differ from the right ones."""
    base, adapter, library = ROUTES[route]
    out = folder / f"out-{route}"
    report = mk.merge_adapter(folder / base, folder / adapter, out, force=True)
    with np.load(folder / f"{adapter}-{library}.npz") as expected:
        return report, differences(read(library, out), expected)
