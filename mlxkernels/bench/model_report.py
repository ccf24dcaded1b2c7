"""The tables of the model suite."""

from rich.console import Console

from mlxkernels.bench.harness import Row, show_table


def _show_speeds(title: str, own: dict[str, Row], console: Console) -> None:
    ours, limit = own["patched"], own["limit"]
    names = {"decode": "decode", "prefill": "prefill"}
    if "context" in limit:
        names["long_decode"] = f"decode\nat {limit['context']}"

    def speed(row: Row, key: str) -> list[str]:
        if key not in row:
            return ["", ""]
        return [
            format(row[key], ".4g" if row[key] < 1000 else ".0f"),
            f"{row[key] / limit[key]:.0%}",
        ]

    def lead(others: list[Row], key: str) -> list[str]:
        speeds = [row[key] for row in others if key in row]
        return [f"{ours[key] / max(speeds):.3g}x" if speeds and key in ours else "", ""]

    peers = [row for row in own.values() if row["is_peer"]]
    labels = {row["name"]: f"peer {i}" for i, row in enumerate(peers, 1)}  # a path can be long
    cells = [
        [labels.get(name, name), *(x for key in names for x in speed(row, key))]
        for name, row in own.items()
    ]
    for name, others in (("stock", [own["stock"]]), ("the fastest peer", peers)):
        if others:
            cells.append([f"patched over {name}", *(x for key in names for x in lead(others, key))])
    headings = (x for name in names.values() for x in (name, "of\nlimit"))
    show_table(console, [f"{title}\ntokens/s", *headings], cells)
    for program, label in labels.items():
        console.print(f"  {label}: {program}")


def show(rows: list[Row], console: Console) -> None:
    for title in dict.fromkeys(row["model"] for row in rows):
        own = {row["name"]: row for row in rows if row["model"] == title}
        ours = own["patched"]
        _show_speeds(title, own, console)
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
    if seconds := ours.get("lora_seconds"):
        console.print(f"  A LoRA step on every layer takes {seconds:.3g} s for the prompt.")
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
