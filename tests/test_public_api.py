"""What was released stays: every name, argument, default and flag in released_api.txt."""

import argparse
import importlib
import inspect
from pathlib import Path

import pytest

from mlxkernels import cli

MODULES = ["", ".compat", ".device", ".lm", ".nn", ".metal.sim"]


def parameters(title, function):
    """A line for each. One that can be given by position also says at which."""
    found = inspect.signature(function).parameters.values()
    for index, parameter in enumerate(found):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else index
        if parameter.default is parameter.empty:
            yield f"{title} needs {parameter.name} ({parameter.kind.description}, {place})"
        else:
            yield f"{title} takes {parameter.name}={parameter.default!r} ({place})"


def members(title, owner):
    ours = [base for base in owner.__mro__ if base.__module__.startswith("mlxkernels")]
    for name in sorted({name for base in ours for name in vars(base)}):
        if name.startswith("_") and name not in ("__init__", "__call__", "__enter__"):
            continue
        yield f"{title}.{name}"
        if inspect.isfunction(member := getattr(owner, name)):
            yield from parameters(f"{title}.{name}", member)
    foreign = next(base for base in owner.__mro__ if base not in ours)
    yield f"{title} is a {foreign.__name__}"


def python_surface():
    for suffix in MODULES:
        module = importlib.import_module(f"mlxkernels{suffix}")
        for name in module.__all__:
            title, value = f"mk{suffix}.{name}", getattr(module, name)
            yield title
            if inspect.isclass(value):
                yield from members(title, value)
            elif inspect.isfunction(value):
                yield from parameters(title, value)


def command_line():
    for command, module in cli._COMMANDS.items():
        module.configure(parser := argparse.ArgumentParser(add_help=False))
        yield f"mlxkernels {command}"
        for action in parser._actions:
            for flag in action.option_strings or [f"<{action.dest}>"]:
                use = "needs" if action.required and action.nargs not in ("*", "...") else "takes"
                yield f"mlxkernels {command} {use} {flag}={action.default!r} ({action.nargs})"
                yield from (f"mlxkernels {command} {flag} {x}" for x in action.choices or ())


def surface():
    return [*python_surface(), *command_line()]


@pytest.fixture(scope="module")
def released():
    return Path(__file__).with_name("released_api.txt").read_text().splitlines()


def test_nothing_that_was_released_is_gone_or_changed(released):
    assert sorted(set(released) - set(surface())) == []


def test_nothing_that_was_released_needs_a_new_argument(released):
    titles = set(released)
    needed = [
        line for line in surface() if " needs " in line and line.split(" needs ")[0] in titles
    ]
    assert sorted(set(needed) - titles) == []


def test_only_public_modules_lie_at_the_root():
    names = {path.name for path in Path(cli.__file__).parents[1].glob("*.py")}
    assert names == {"__init__.py", "__main__.py", "device.py", "nn.py"}
