"""Lets code that runs in the server's generating thread find that server."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from mlxkernels.core.arrays import namespace
from mlxkernels.lm.patching import mlx_lm_private, patch_targets

owner = ContextVar[Any]("owner", default=None)  # in that thread, mlx-lm's `ResponseGenerator`


def _run(stock: Callable[[Any], None], generator: Any) -> None:
    owner.set(generator)
    try:
        stock(generator)
    finally:
        namespace("mlx").clear_streams()  # MLX needs this of a thread, or the exit may abort


def find() -> patch_targets.Site:
    generator = patch_targets.class_in(patch_targets.module("server"), "ResponseGenerator")
    changes = patch_targets.in_place(generator, mlx_lm_private.RUN_GENERATE, _run)
    return patch_targets.Site("in the server, a request that fails takes no other with it", changes)
