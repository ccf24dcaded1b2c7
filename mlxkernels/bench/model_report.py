"""The tables of the model suite."""

from rich.console import Console

from mlxkernels.bench.harness import Row, show_table

_HEADINGS = "decode\ntokens/s", "patched\nover it", "prefill\ntokens/s", "patched\nover it"


def _figures(row: Row, ours: Row) -> list[str]:
    timed = [key for key in ("decode", "prefill") if key in row and key in ours]
    return [x for key in timed for x in (f"{row[key]:.4g}", f"{ours[key] / row[key]:.3g}")]


def show(rows: list[Row], console: Console) -> None:
    for title in dict.fromkeys(row["model"] for row in rows):
        own = {row["name"]: row for row in rows if row["model"] == title}
        ours = own["patched"]
        cells = [[name, *_figures(row, ours)] for name, row in own.items()]
        show_table(console, [title, *_HEADINGS], cells)
        for name, row in own.items():
            if "error" in row:
                console.print(f"  {name}: its logits are within {row['error']:.1e} of stock's")
            if "note" in row:
                console.print(f"  {name}: {row['note']}")
        if "four_tokens" in ours:
            _show_costs(ours, console)
        if "races" in ours:
            _show_races(ours["races"], console)
    console.print()


def _show_costs(ours: Row, console: Console) -> None:
    console.print(
        f"  A step of 4 tokens takes {ours['four_tokens']:.2f} times as long as one of 1, and a "
        f"batch of 4 takes {ours['four_rows']:.2f} times."
    )
    if lora := ours.get("lora_step"):
        console.print(f"  A LoRA step on every layer takes {lora:.2f} times as long as a prefill.")
    if ours["peak_bytes"] is not None:
        weights, peak = ours["weight_bytes"] / 2**20, ours["peak_bytes"] / 2**20
        console.print(f"  Decoding peaks at {weights:.0f} MiB of weights + {peak - weights:.0f}.")


def _show_races(races: list[Row], console: Console) -> None:
    console.print("\nRaces at first use, in microseconds a call" if races else "\nNo new race.")
    for race in races:
        times = ", ".join(
            f"{name} {seconds * 1e6:.0f}" for name, seconds in race["seconds"].items()
        )
        if race["winner"] is None:
            console.print(f"  {race['call']}: no time was left, so the default ran")
        else:
            console.print(f"  {race['call']}: {race['winner']} won ({times or 'not timed here'})")
