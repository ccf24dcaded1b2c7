"""Tells a value that a user typed from the same value as a flag's default."""

import argparse
from types import ModuleType, SimpleNamespace
from typing import Any

from mlxkernels.lm.patching import patch_targets

_MARKED = ("num_draft_tokens", "quantized_kv_start", "kv_group_size")


class Default(int):
    """The value of a flag that was not typed. To mlx-lm it is an integer like any other."""


class DefaultText(str):
    """The same, for a flag that takes a word."""


class _MarkingParser(argparse.ArgumentParser):
    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        action = super().add_argument(*names, **options)
        if action.dest in _MARKED and isinstance(action.default, int):
            action.default = Default(action.default)
        return action


def marking_defaults(command: ModuleType, function: str) -> patch_targets.Change:
    """The change by which the parser that this function builds gives `Default`s."""
    patch_targets.require_call(command, function, "ArgumentParser")
    stand_in = SimpleNamespace(**vars(argparse) | {"ArgumentParser": _MarkingParser})
    return command, "argparse", stand_in
