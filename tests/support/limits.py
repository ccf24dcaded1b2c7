"""What CI asks of the code that a GPU's compiler makes of a kernel, at a real model's sizes."""

from collections import Counter

from mlxkernels.metal import sim


def kernel_name(launch):
    """Such as "gated_delta_nax_bfloat16_t_128", which begins with the kernel's folder and file."""
    return launch.program.name.removeprefix("custom_kernel_").removeprefix("mk_")


def mean_load_width(loads):
    """The bytes that a load brings a lane, on average. `loads` counts them by width."""
    count = sum(loads.values())
    return sum(width * n for width, n in loads.items()) / count if count else 0.0


def assert_within_limits(launch, *, branches, load_width, simdgroups=1):
    """Nothing spills, and the main loop has at most so many branches and loads at least so wide."""
    code = sim.generated_code(launch)
    report = f"{kernel_name(launch)[:60]}\n{code}"
    print(f"\n{report}")
    assert code.spilled_bytes == 0, report
    assert code.simdgroups >= simdgroups, report
    assert code.main_loop.divergent_branches <= branches, report
    assert mean_load_width(code.main_loop.loads) >= load_width, report
    return code


def state_width(code, state):
    """The narrowest load that a lane needs, outside the main loop, to have read its state."""
    missing = state.nbytes / (32 * code.simdgroups)
    outside = Counter(code.whole.loads) - Counter(code.main_loop.loads)
    for width in sorted(outside, reverse=True):
        missing -= width * outside[width]
        if missing <= 0:
            return width
    raise AssertionError("the state is not read outside the main loop")
