"""The options of `rawconv conv`, and finding another program's pasted command line among them."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from rawconv.cli import common
from rawconv.problems.conv import ACTIVATIONS, DIRECTIONS, ROUNDINGS
from rawconv.problems.notations import composable_kernel, miopen_command
from rawconv.problems.shift import BORDERS

_DATA = "reals (the default), integers, ones, checkerboard, or a .npy file."
_IN_FRONT = re.compile(r"[A-Z_0-9]+=\S*|[$%]|sudo|env|time|nice|rocprof\w*")  # of a pasted program's name


def _choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


def _switch(*names: str, help: str) -> Callable[[Any], Any]:
    return click.option(*names, is_flag=True, default=None, help=help)


# Each sets the problem's field of the same name.
_PROBLEM_OPTIONS = (
    click.option("--op", type=_choice("conv", "shift", "gemm"), help="The operation; conv by default."),
    click.option(
        "--direction",
        type=_choice(*DIRECTIONS, "all"),
        help="The layer's forward pass, the gradient of its data or of its weights, or all three.",
    ),
    click.option("-n", "--n", "--batch", "n", metavar="N", help="Batch; for gemm, columns of the result."),
    click.option("-c", "--c", "c", metavar="C", help="Input channels, over all groups."),
    click.option("-k", "--k", "k", metavar="K", help="Output channels; for gemm, the inner size."),
    click.option("-m", "--m", "m", metavar="M", help="For gemm, rows of the result."),
    click.option("--size", metavar="HxW", help="The input: W, HxW or DxHxW."),
    click.option("--filter", metavar="RxS", help="One number, or one a dimension, as are the next five."),
    click.option("--stride", metavar="LIST"),
    click.option("--dilation", metavar="LIST"),
    click.option("--padding", "--pad", "padding", metavar="LIST", help="Both sides; also same or valid."),
    click.option("--pad-left", metavar="LIST"),
    click.option("--pad-right", metavar="LIST"),
    click.option("--groups", metavar="G"),
    click.option("--dtype", metavar="TYPE", help="fp16 (the default), bf16, fp32, tf32 or int8."),
    click.option("--precision", type=_choice("fp32", "tf32"), help="Of fp32 products."),
    click.option("--out-dtype", metavar="TYPE", help="fp32 or int8; by default the input's type, and int32 for int8."),
    click.option("--layout", metavar="NAME", help="nchw (the default) or nhwc."),
    click.option("--vector", metavar="V", help="For int8 in nchw: 4, 16 or 32 channels in a last axis."),
    click.option("--filter-layout", type=_choice("crsk"), help="Store the filter as C,*filter,K."),
    _switch("--bias", help="Add a bias to each output channel; for weights, write its gradient too."),
    _switch("--scaled", help="Scale each output channel."),
    _switch("--residual", help="Add a tensor like the output, before the activation."),
    click.option("--activation", type=_choice(*ACTIVATIONS, "none")),
    click.option("--rounding", type=_choice(*ROUNDINGS), help="Of ties, for integer outputs."),
    click.option("--input-op", metavar="C", help="A C expression in v, applied to x. Needs a compiler."),
    click.option("--weight-op", metavar="C", help="Likewise, applied to w."),
    click.option("--output-op", metavar="C", help="Likewise, applied to y before rounding."),
    click.option("--border", type=_choice(*BORDERS), help="For shift."),
    click.option("--max-shift", metavar="S", help="For shift: draw shifts from -S to S; 1 by default."),
    click.option("--shift-h", metavar="LIST", help="For shift: one a channel."),
    click.option("--shift-w", metavar="LIST"),
    _switch("--trans-a", help="For gemm: a is stored k by m."),
    _switch("--trans-b", help="For gemm: b is stored n by k."),
)
_RUN_OPTIONS = (
    click.option(
        "--only", metavar="TEXT", multiple=True, help="Keep problems whose name holds TEXT or matches a glob."
    ),
    click.option("--data", metavar="KIND", help="For both inputs: reals, integers, ones or checkerboard."),
    click.option("--x", "--x-data", "x", metavar="DATA", help=f"For x: {_DATA}"),
    click.option("--w", "--w-data", "w", metavar="DATA", help="For w, likewise."),
    click.option("--y", "--y-data", "y", metavar="DATA", help="For the gradient of y, likewise."),
    click.option("--seed", type=click.IntRange(0), metavar="N", help="Of the data; 0 by default."),
    click.option("--repeats", type=click.IntRange(1, 100_000), metavar="N", help="How many timings to take."),
    click.option("--verify/--no-verify", default=None, help="Compare with the host reference (the default)."),
    _switch("--verify-all", help="Compare every output of a large problem, not a sample."),
    click.option("--save", type=click.Path(path_type=Path), metavar="FOLDER", help="Write x.npy, w.npy and y.npy."),
    click.option("--algorithm", type=_choice("implicit_gemm", "direct", "tables")),
    click.option("--config", metavar="JSON", help="A configuration that --list-kernels shows, or a part of one."),
    _switch("--tune", help="Verify and time the likeliest kernels, and use the fastest."),
    _switch("--force", help="Run on the CPU device however long it takes."),
    _switch("--list-kernels", help="Only list the algorithms and kernels that could run each problem."),
    _switch("--dry-run", help="Only print the problems. Needs no device."),
    common.device_option,
    common.json_option,
)


def options(function: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed((*_PROBLEM_OPTIONS, *_RUN_OPTIONS)):
        function = option(function)
    return function


def _starts_miopen(word: str) -> bool:
    program = re.split(r"[/\\]", word)[-1].lower().removesuffix(".exe")
    return program == "miopendriver" or (word in miopen_command.COMMANDS and not os.path.isfile(word))


def _starts_composable_kernel(word: str) -> bool:
    return bool(composable_kernel.PROGRAM.search(word)) or (word.isdigit() and not os.path.isfile(word))


def _names_program(word: str) -> bool:
    return _starts_miopen(word) or bool(composable_kernel.PROGRAM.search(word))


class ConvCommand(click.Command):
    """Gathers the words of a command line that was pasted without quotes into one argument."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own = {
            name: not param.is_flag
            for param in self.get_params(ctx)
            if isinstance(param, click.Option)
            for name in (*param.opts, *param.secondary_opts)
        }
        return super().parse_args(ctx, _gathered(args, own))


def _is_miopen_flag(word: str, following: Sequence[str]) -> bool:
    """Whether a flag that both programs have is MIOpenDriver's, all of which take a value."""
    if not word.startswith("--"):
        return True
    return word in miopen_command.LONG_FLAGS and bool(following) and following[0].isdigit()


def _gathered(args: Sequence[str], takes_value: dict[str, bool]) -> list[str]:
    kept: list[str] = []
    pasted: list[str] = []
    from_miopen = False
    rest = list(args)
    while rest:
        word = rest.pop(0)
        flag = word.partition("=")[0]
        if flag in takes_value and not (from_miopen and _is_miopen_flag(word, rest)):
            kept.append(word)
            if takes_value[flag] and flag == word and rest:
                kept.append(rest.pop(0))
        elif pasted and (from_miopen or not re.match(r"-[^0-9]", word)):
            pasted.append(word)
        elif _starts_miopen(word) or _starts_composable_kernel(word):
            from_miopen = _starts_miopen(word)
            pasted.append(word)
        elif not (_IN_FRONT.fullmatch(word) and any(map(_names_program, rest)) and not os.path.isfile(word)):
            kept.append(word)
    return [" ".join(pasted), *kept] if pasted else kept
