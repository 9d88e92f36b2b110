"""Write a run's policy as one file, from a batch of raw observations to the deterministic actions.

onefile-rl export runs/mine

onefile-rl export runs/mine/best --script my_ppo.py --format pt2

The file is written only if it gives the policy's own actions, to 1e-5.
"""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import tyro
from torch import Tensor, nn

from onefile_rl import scripts
from onefile_rl.console import CommandError, need, notify, plain_errors
from onefile_rl.export.graphs import Graph, Inputs, graph_of
from onefile_rl.folders import runs

TOLERANCE = 1e-5
Runner = Callable[[Inputs], Sequence[Any]]


@dataclass
class Args:
    run_dir: tyro.conf.Positional[Path]  # a run's folder, or its best/
    format: Literal["onnx", "pt2"] = "onnx"  # pt2 is a torch.export program
    output: Path | None = None  # the file to write; None is policy.onnx or policy.pt2 in the run's folder
    script: Path | None = None  # your edited copy of a script, if that trained the run


def load_policy(folder: Path, copy: Path | None) -> Any:
    checkpoint = runs.read_checkpoint(folder)
    # A folder may be a stranger's, so it can choose only among our scripts.
    name = runs.copied_script(folder.resolve().parent if folder.resolve().name == "best" else folder)
    name = name or checkpoint["script"]
    if not copy and name not in scripts.KNOWN:
        raise CommandError(f"{folder} was trained by {name}.py: give that file with --script")
    path = scripts.find(copy) if copy else scripts.ours(name)
    script = scripts.load(path)
    try:
        policy = script.load_policy(folder)
    except script.RunError as error:
        raise CommandError(f"{error}{'' if copy else ' (an edited script needs --script)'}") from error
    if added := set(checkpoint["args"]) - {field.name for field in fields(script.Args)}:
        advice = "give the copy that trained it with --script"
        raise CommandError(f"{folder} has the setting {min(added)}, and {path.name} does not: {advice}")
    if wrappers := checkpoint["args"].get("wrappers"):
        notify(f"the run's wrappers are not in the file, so keep them around the env: {' '.join(wrappers)}")
    return policy


class Positional(nn.Module):
    """Gives every graph one call form, whatever its arguments are named."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.policy = module

    def forward(self, *inputs: Tensor) -> Any:
        return self.policy(*inputs)


def batch_axes(graph: Graph) -> tuple:
    return (({0: torch.export.Dim("batch", min=1)},) * len(graph.examples),)


def trace(graph: Graph) -> torch.export.ExportedProgram:
    pair = tuple(part[[0, -1]] for part in graph.examples.values())  # one row would fix the batch's size
    module = Positional(graph.module).eval().requires_grad_(False)
    return torch.export.export(module, pair, dynamic_shapes=batch_axes(graph))


def to_pt2(graph: Graph, _outputs: list[str]) -> tuple[bytes, Runner]:
    file = io.BytesIO()
    torch.export.save(trace(graph), file)
    module = torch.export.load(io.BytesIO(file.getvalue())).module()

    def run(inputs: Inputs) -> Sequence[Tensor]:
        outputs = module(*inputs.values())
        return [outputs] if isinstance(outputs, Tensor) else outputs

    return file.getvalue(), run


def to_onnx(graph: Graph, outputs: list[str]) -> tuple[bytes, Runner]:
    import onnxruntime

    names: dict[str, Any] = {"input_names": list(graph.examples), "output_names": outputs}
    program: Any = torch.onnx.export(trace(graph), dynamic_shapes=batch_axes(graph), verbose=False, **names)
    model = program.model_proto
    for node in model.graph.node:
        node.ClearField("metadata_props")  # stack traces, which hold the user's paths
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda inputs: session.run(None, {name: part.numpy() for name, part in inputs.items()})


@contextmanager
def quiet_exporters() -> Iterator[None]:
    """They warn about their own internals, and fail with pages of text."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    except Exception as error:  # each stage has types of its own
        cause = error.__cause__ or error
        reason = str(cause).strip().partition("\n")[0]
        raise CommandError(f"torch cannot export this policy: {type(cause).__name__}: {reason}") from error
    finally:
        logging.disable(logging.NOTSET)


def largest_difference(run: Runner, inputs: Inputs, outputs: dict[str, np.ndarray], rows: slice) -> float:
    """Refuses one over the tolerance. An output larger than 1 is judged against its size, as floats are."""
    largest, answers = 0.0, run({name: part[rows] for name, part in inputs.items()})
    for (name, usual), answer in zip(outputs.items(), answers, strict=True):
        actual, expected = np.asarray(answer), usual[rows]
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            forms = [f"{array.dtype} {list(array.shape)}" for array in (actual, expected)]
            raise CommandError(f"the export's {name} would be {forms[0]}, and the policy's are {forms[1]}")
        size = np.abs(usual).max(0, initial=1) if usual.dtype.kind == "f" else 1
        difference = float((np.abs(actual.astype(float) - expected) / size).max())
        if not difference <= TOLERANCE:  # a NaN fails this too
            fault = f"the export's {name} differ from the policy's by {difference:.2g}, more than {TOLERANCE}"
            raise CommandError(f"{fault}, so nothing was written")
        largest = max(largest, difference)
    return largest


def describe(name: str, array: np.ndarray) -> str:
    return f"{name}: {array.dtype} [{', '.join(['batch', *map(str, array.shape[1:])])}]"


def main(words: list[str] | None = None, prog: str | None = None) -> None:
    args = tyro.cli(Args, args=words, prog=prog, description=__doc__)
    with plain_errors():
        path = args.output or args.run_dir / f"policy.{args.format}"
        if path.suffix != f".{args.format}":  # which also keeps it off a run's own files
            raise CommandError(f"--output must end in .{args.format}, as --format is {args.format}")
        if args.format == "onnx":
            need("ONNX", "export", "onnx", "onnxruntime", "onnxscript")
        graph = graph_of(load_policy(args.run_dir, args.script))
        outputs = graph.reference(graph.examples)
        print(f"Exporting {args.run_dir}", flush=True)
        with quiet_exporters():
            content, run = {"onnx": to_onnx, "pt2": to_pt2}[args.format](graph, list(outputs))
        batches = (slice(None), slice(1))  # a batch of one is what most callers send
        difference = max(largest_difference(run, graph.examples, outputs, rows) for rows in batches)
        runs.write_atomically(path, content)
        for name, part in graph.examples.items():
            print("  input ", describe(name, part.numpy()))
        for name, array in outputs.items():
            print("  output", describe(name, array))
        checked = len(next(iter(outputs.values())))
        print(f"Wrote {path}, which differs from the policy by {difference:.2g} on {checked} observations")
