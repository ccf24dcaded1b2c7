"""The declaration of an op: all that generic code may know about it."""

import enum
import functools
import os
import typing
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from mlxkernels.core import environment
from mlxkernels.core.arrays import Array, HostArray, Namespace, Spec, dtype_name, spec_of
from mlxkernels.core.checks import FLOATS, INTEGERS, Checker
from mlxkernels.core.engine import Engine

ArraysT = TypeVar("ArraysT", bound=tuple[Any, ...])  # an op's `Inputs[Array]`
SpecsT = TypeVar("SpecsT", bound=tuple[Any, ...])  # its `Inputs[Spec]`
OptionsT = TypeVar("OptionsT", bound=Hashable)  # all its arguments that are not arrays
Results: TypeAlias = Sequence[Array]
Casts: TypeAlias = dict[str, str]  # for some inputs, the dtype that they must first take

IN_PARTS = "parts"  # the variant that runs an op as the ops that it is made of


class RunPart(Protocol):
    """Runs one of the ops that another is made of. With `stops` it gives the states there too."""

    def __call__(
        self, op: "AnyOp", inputs: Any, options: Any, stops: tuple[int, ...] = (), /
    ) -> Results: ...


class Role(enum.Enum):
    """What an input is to the op."""

    TOKENS = "one entry for each token: [B, T, ...]"
    PARAMETER = "shared by all rows and tokens"
    STATE = "carried from call to call, with a row for each sequence"
    MASK = "[B, T], false at a token that is not there"
    OFFSETS = "where packed sequences start"
    MEMORY = "laid out in the op's own way, and differentiable"
    CONSTANT = "laid out in the op's own way, with no gradient"


class Input(NamedTuple):
    """The declaration of one input. It annotates a field of the op's `Inputs` class."""

    role: Role
    # Its axes, with alternatives between bars: "H|H P". A state's leave out the rows. Without a
    # layout, the op's own check looks at the shape.
    layout: str | None = None
    dtypes: Sequence[str] = FLOATS
    optional: bool = False  # `Op` sets it for a field whose type allows None
    argument: str | None = None  # the public function's name for it, if that differs
    parameter_rank: int | None = None  # with this many axes, it is a parameter after all


MASK = Input(Role.MASK, "B T", ("bool",), optional=True)
OFFSETS = Input(Role.OFFSETS, None, INTEGERS, optional=True, argument="cu_seqlens")


class InputChecker(Checker):
    """Checks inputs against their declarations, and learns the size of each named axis."""

    def __init__(self, title: str, declared: Mapping[str, Input], specs: Any) -> None:
        super().__init__(title)
        self.sizes: dict[str, int] = {}
        self.casts: Casts = {}
        self._declared, self._specs = declared, specs

    def match(self, *names: str) -> None:
        """Checks the shapes and dtypes of those of these inputs that were given."""
        for name in names:
            if (spec := getattr(self._specs, name)) is None:
                continue
            declared = self._declared[name]
            argument = declared.argument or name
            layouts = declared.layout.split("|") if declared.layout else []
            if declared.role is Role.OFFSETS:
                self.packing(argument, spec, self.sizes)
            if declared.role is Role.STATE:
                rows = "sequences" if "sequences" in self.sizes else "B"
                layouts = [f"{rows} {layout}" for layout in layouts]
            if layouts:
                self.shape(argument, spec, self.sizes, *layouts)
            self.dtype(argument, spec, declared.dtypes)


@dataclass(frozen=True, kw_only=True)
class Examples(Generic[SpecsT, OptionsT]):
    """How to make well-conditioned calls of an op, and what they should give."""

    # Takes B, T, a dtype and sizes by name, and describes a call.
    describe: Callable[..., tuple[SpecsT, OptionsT]]
    # Turns NumPy inputs that hold normal noise, or random bits, into plausible ones.
    condition: Callable[[Any, OptionsT, np.random.Generator], Any] = lambda noise, *_: noise
    # The results in float64, by the definition. It shares no code with any back end.
    reference: Callable[[Any, OptionsT], Sequence[HostArray]]
    real_sizes: Mapping[str, int]  # those of a real model's layer
    small_sizes: Sequence[Mapping[str, int]]  # which `mlxkernels check` tries
    keywords: Mapping[str, object] = field(default_factory=dict)  # of the public function
    flops: Callable[[SpecsT], int] = lambda specs: 0  # for one token of one row
    # For results in a lossy format: what they stand for, and the relative error that it allows.
    decode: Callable[[Namespace, Results, OptionsT], Results] = lambda xp, results, options: results
    rounding: Callable[[OptionsT], float] = lambda options: 0.0


def _from_definition(
    engine: Engine, op: "AnyOp", inputs: Any, options: Hashable, cotangents: Results
) -> Results:
    """The array form of an op whose definition needs little memory at any size."""
    if not cotangents:
        return op.definition(engine.xp, inputs, options)
    definition = functools.partial(op.definition, engine.xp)
    return engine.vjp(*op.flattened(definition, inputs, options), tuple(cotangents))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Op(Generic[ArraysT, SpecsT, OptionsT]):
    """An op, declared once. Its results are some outputs, and then a new value for each state."""

    name: str
    record: Any  # the `Inputs` class
    # Declares the fields that `record` does not annotate. Afterwards it holds all, in their order.
    inputs: Mapping[str, Input] = field(default_factory=dict)
    # Checks what the layouts cannot express. Whatever it does not match is matched afterwards.
    check: Callable[[InputChecker, SpecsT, OptionsT], None] = lambda checker, specs, options: None
    results: Callable[[Any, OptionsT], Sequence[Spec]] = lambda specs, options: specs.results
    result_layouts: Sequence[str] = ()  # a sharded result follows the inputs with the same axes
    # The op in array operations and bounded memory. Given cotangents, it gives the gradients.
    array_form: Callable[[Engine, "AnyOp", ArraysT, OptionsT, Results], Results] = _from_definition
    definition: Callable[[Namespace, ArraysT, OptionsT], Results]  # unrolled, for tiny calls
    examples: Examples[SpecsT, OptionsT]

    # The op as calls of others, which give its states in their order. Such an op is private, and a
    # back end that has no kernel for it runs these.
    parts: Callable[[Namespace, RunPart, ArraysT, OptionsT], Results] | None = None
    token_axis: int = 1  # of its first input. The table of plans tells long calls by it
    falls_back: bool = False  # a named back end that has no kernel for it hands it to "mlx"
    # Brings checked inputs into the one form that kernels take. It leaves that form as it is.
    standardise: Callable[[Namespace, ArraysT, OptionsT], tuple[ArraysT, OptionsT]] | None = None
    # For a call with nothing to compute, the value that fills each output. Else it gives None.
    # By default that is zero when there are no tokens.
    when_empty: Callable[[SpecsT, OptionsT], Sequence[float] | None] | None = None
    no_gradient: Callable[[SpecsT, OptionsT], str | None] = lambda specs, options: None  # why not
    # Stands for the inputs in the key of a forward plan, if some length grows from call to call.
    # It leaves that length out, and the op's kernels read it from the arrays.
    plan_key: Callable[[ArraysT, OptionsT], Hashable] | None = None
    # The inputs on which a race times a call, where the call's own would mislead or take too long.
    for_race: Callable[[SpecsT, OptionsT], SpecsT] = lambda specs, options: specs
    # Turns a race's zeros into typical inputs, for an op whose time depends on its values.
    typical: Callable[[Namespace, ArraysT], ArraysT] | None = None
    # Environment variables that name a preferred variant, and the variant for each value.
    variant_variables: Sequence[str] = ()
    variant_names: Mapping[str, str] = field(default_factory=dict)
    tuning_words: Callable[[SpecsT], Sequence[str]] = lambda specs: ()  # its forms in tuning.json

    def __post_init__(self) -> None:
        inputs = {}
        for name, hint in typing.get_type_hints(self.record, include_extras=True).items():
            is_annotated = typing.get_origin(hint) is Annotated
            kind, declared = typing.get_args(hint) if is_annotated else (hint, self.inputs[name])
            may_be_none = declared.optional or type(None) in typing.get_args(kind)
            inputs[name] = declared._replace(optional=may_be_none)
        object.__setattr__(self, "inputs", inputs)

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def states(self) -> tuple[str, ...]:
        return self.declared(Role.STATE)

    @functools.cached_property
    def variables(self) -> tuple[bytes, ...]:
        """The environment variables on which its plans depend."""
        return tuple(map(os.fsencode, (*environment.PLANNING, *self.variant_variables)))

    def declared(self, role: Role) -> tuple[str, ...]:
        return tuple(name for name, declared in self.inputs.items() if declared.role is role)

    def argument(self, name: str) -> str:
        """What the public function calls this input."""
        return self.inputs[name].argument or name

    def given(self, inputs: ArraysT | SpecsT, *roles: Role) -> dict[str, Any]:
        """The inputs that are not None and have one of these roles, by name."""
        found = {}
        for (name, declared), x in zip(self.inputs.items(), inputs, strict=True):
            if x is not None:
                role = Role.PARAMETER if x.ndim == declared.parameter_rank else declared.role
                if role in roles:
                    found[name] = x
        return found

    def first(self, inputs: ArraysT | SpecsT, role: Role) -> Any:
        """The first input of this role that is given, or None."""
        return next(iter(self.given(inputs, role).values()), None)

    def differentiable(self, inputs: ArraysT | SpecsT) -> list[str]:
        """The inputs whose gradients a backward pass gives, in order. An absent state has one."""
        given = self.given(inputs, Role.TOKENS, Role.PARAMETER, Role.MEMORY)
        return [*(name for name, x in given.items() if "int" not in dtype_name(x)), *self.states]

    def flattened(
        self, function: Callable[[ArraysT, OptionsT], Results], inputs: ArraysT, options: OptionsT
    ) -> tuple[Callable[..., Results], list[Array]]:
        """For a `vjp`: `function` as one of the differentiable inputs alone, and those inputs."""
        names = self.differentiable(inputs)

        def flat(*values: Array) -> Results:
            changed = self.replace(inputs, dict(zip(names, values, strict=True)))
            return tuple(function(changed, options))

        return flat, [getattr(inputs, name) for name in names]

    def mean_length(self, specs: SpecsT) -> int:
        """The tokens in an average sequence."""
        B, T = self.first(specs, Role.TOKENS).shape[:2]
        offsets = self.first(specs, Role.OFFSETS)
        return T if offsets is None else B * T // max(offsets.shape[0] - 1, 1)

    def specs_of(self, inputs: ArraysT) -> SpecsT:
        return self.record._make(None if x is None else spec_of(x) for x in inputs)

    def replace(self, inputs: ArraysT, changes: Mapping[str, Array | None]) -> ArraysT:
        return self.record._replace(inputs, **changes)

    def map(self, inputs: ArraysT, function: Callable[[Array], Array], *roles: Role) -> ArraysT:
        """Applies `function` to the given inputs that have one of these roles, or else to all."""
        chosen = self.given(inputs, *roles or Role)
        return self.replace(inputs, {name: function(x) for name, x in chosen.items()})


AnyOp: TypeAlias = Op[Any, Any, Any]
