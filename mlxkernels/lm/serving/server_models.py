"""Which model, adapter and draft model answer a request to mlx-lm's server."""

import argparse
import dataclasses
import os
from typing import Any

from mlxkernels.lm.patching import digests, patch_targets

_DEFAULT = "default_model"  # mlx-lm's name for what was given on the command line


def _is_same(name: str, other: str) -> bool:
    """`/v1/models` lists a folder by its absolute path, however it was typed."""
    return name == other or os.path.realpath(name) == os.path.realpath(other)


def _resolved(asked: Any, flags: argparse.Namespace) -> Any:
    """A request's `ModelDescription`, with the paths of what it means.

    mlx-lm applies `--adapter-path` only if a request names no model, and then whatever adapter
    the request asks for. Equal descriptions also let requests share a batch and stored prompts.
    """
    model, adapter = asked.model, asked.adapter
    if flags.model is not None and (model == _DEFAULT or _is_same(model, flags.model)):
        model = flags.model
    if adapter is None and flags.model in (model, None):
        adapter = flags.adapter_path
    draft = flags.draft_model if asked.draft == _DEFAULT else asked.draft
    return dataclasses.replace(asked, model=model, adapter=adapter or None, draft=draft or None)


def _generate(
    stock: Any, self: Any, request: Any, generation_args: Any, progress_callback: Any = None
) -> Any:
    generation_args.model = _resolved(generation_args.model, self.cli_args)
    return stock(self, request, generation_args, progress_callback)


def find() -> patch_targets.Site:
    server = patch_targets.module("server")
    generator = patch_targets.class_in(server, "ResponseGenerator")
    digests.require_source(patch_targets.class_in(server, "ModelProvider"), "load", "142c3dc2")
    patch_targets.require_parameters(
        generator, "generate", ["self", "request", "generation_args", "progress_callback"]
    )
    summary = "the server keeps its adapter for a request that names the model"
    return patch_targets.Site(summary, [patch_targets.around(generator, "generate", _generate)])
