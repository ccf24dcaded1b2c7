"""Run any mlx-lm command with the patch applied, as in `mlxkernels lm lora --train ...`."""

import argparse
import contextlib
import importlib
from pathlib import Path

import mlxkernels as mk
from mlxkernels.cli import patched
from mlxkernels.cli.arguments import CommandError, byte_count, positive, require_library
from mlxkernels.core.hardware import is_distributed
from mlxkernels.lm.cache.prefix_folder import DEFAULT_BYTES, PrefixFolder
from mlxkernels.lm.patching.patch_targets import MLX_LM, applied
from mlxkernels.lm.serving import server
from mlxkernels.lm.serving.nan_logits import NanLogits
from mlxkernels.lm.serving.server_exit import ServerFailed
from mlxkernels.lm.speculation import drafting
from mlxkernels.lm.speculation.mtp_files import NoHead
from mlxkernels.lm.training.command import fine_tuning
from mlxkernels.lm.training.data_files import BadData

_DRAFTING = ("generate", "chat", "server", "benchmark")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # or mlx-lm's --prompt would count as short for flags of ours
    _add_our_flags(parser)
    parser.add_argument("subcommand", help="generate, chat, lora, server, or another of mlx-lm's")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on as they are")


def _add_our_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--snapshots",
        type=positive,
        default=0,
        metavar="N",
        help="recurrent states to keep for each prompt, for the server to resume from",
    )
    parser.add_argument(
        "--draft",
        metavar="lookup|mtp",
        help="speculate, with passages of the text so far or with the model's own MTP head",
    )
    parser.add_argument(
        "--prompt-cache-dir",
        metavar="FOLDER",
        help="for server: keep prefixes in this folder too. Its files hold what clients wrote",
    )
    parser.add_argument(
        "--prompt-cache-dir-bytes",
        type=byte_count,
        metavar="SIZE",
        help=f"the most that the folder holds (default: {DEFAULT_BYTES // 10**9}GB)",
    )
    parser.add_argument(
        "--pack",
        action="store_true",
        help="for lora: fill each row with whole examples, in place of padding",
    )


def _for_mlx_lm(arguments: argparse.Namespace) -> list[str]:
    """What follows the subcommand, less our own flags, which are added to `arguments`."""
    ours = argparse.ArgumentParser("mlxkernels lm", add_help=False, allow_abbrev=False)
    _add_our_flags(ours)
    _, theirs = ours.parse_known_args(arguments.arguments, arguments)
    if arguments.pack and arguments.subcommand != "lora":
        raise CommandError(f"--pack is for lora, not {arguments.subcommand}.")
    if arguments.snapshots and arguments.subcommand != "server":
        raise CommandError(f"--snapshots is for server, not {arguments.subcommand}.")
    if arguments.prompt_cache_dir is not None and arguments.subcommand != "server":
        raise CommandError(f"--prompt-cache-dir is for server, not {arguments.subcommand}.")
    if arguments.prompt_cache_dir_bytes and arguments.prompt_cache_dir is None:
        raise CommandError("--prompt-cache-dir-bytes needs --prompt-cache-dir.")
    if (draft := arguments.draft) is None:
        return theirs
    if draft not in drafting.NAMES and ("/" in draft or Path(draft).is_dir()):
        arguments.draft = None
        return [*theirs, f"--draft-model={draft}"]  # mlx-lm takes --draft as short for that
    if draft not in drafting.NAMES:
        raise CommandError(f"--draft is {draft!r}; expected lookup or mtp.")
    if arguments.subcommand not in _DRAFTING:
        raise CommandError(f"--draft is for {', '.join(_DRAFTING)}, not {arguments.subcommand}.")
    return theirs


def _refuse_flags_without_effect(subcommand: str, draft: str | None, theirs: list[str]) -> None:
    """mlx-lm would accept these, and then ignore one of them or fail in the middle of an answer."""
    if subcommand not in (*_DRAFTING, "cache_prompt"):
        return
    parser = argparse.ArgumentParser("mlxkernels lm", add_help=False)  # it knows abbreviations
    for flag in ("--draft-model", "--num-draft-tokens", "--max-kv-size", "--kv-bits"):
        parser.add_argument(flag)
    parser.add_argument("--prompt-cache-file")
    parser.add_argument("--prompt")  # or it would count as short for the one above
    typed, _ = parser.parse_known_args(theirs)
    if draft and typed.draft_model:
        raise CommandError("give --draft or --draft-model, not both.")
    if subcommand == "generate" and typed.num_draft_tokens and not (draft or typed.draft_model):
        raise CommandError("--num-draft-tokens needs --draft or --draft-model.")
    if subcommand == "generate" and typed.max_kv_size and typed.prompt_cache_file:
        raise CommandError("a --prompt-cache-file keeps the --max-kv-size that it was made with.")
    if typed.max_kv_size and typed.kv_bits:
        raise CommandError("give --max-kv-size or --kv-bits: mlx-lm cannot quantize such a cache.")


def _prefix_folder(arguments: argparse.Namespace) -> PrefixFolder | None:
    if (path := arguments.prompt_cache_dir) is None:
        return None
    if not path:
        raise CommandError("--prompt-cache-dir is empty; expected a folder.")
    if is_distributed():
        raise CommandError("--prompt-cache-dir cannot serve a model that is sharded.")
    try:
        return PrefixFolder(path, arguments.prompt_cache_dir_bytes or DEFAULT_BYTES)
    except OSError as error:
        raise CommandError(f"--prompt-cache-dir cannot be used: {error}") from None


def run(arguments: argparse.Namespace) -> int:
    require_library(MLX_LM)
    theirs = _for_mlx_lm(arguments)
    _refuse_flags_without_effect(arguments.subcommand, arguments.draft, theirs)
    folder = _prefix_folder(arguments)
    try:
        patch = mk.patch(snapshots=arguments.snapshots, draft=arguments.draft)
    except ValueError as error:
        raise CommandError(str(error)) from None
    with (
        patched.as_command_of(MLX_LM, patch, arguments.subcommand, theirs),
        applied([(server, "folder", folder)]),
        fine_tuning(arguments.pack) if arguments.subcommand == "lora" else contextlib.nullcontext(),
    ):
        try:
            importlib.import_module("mlx_lm.cli").main()
        except (NoHead, BadData, NanLogits, ServerFailed) as error:
            raise CommandError(str(error)) from None
    return 0
