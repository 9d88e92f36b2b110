"""Kinder words for the ways in which a run can end early."""

import errno
import os
import pickle
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from onefile_rl.console import CommandError
from onefile_rl.extras import teams
from onefile_rl.folders.runs import read_checkpoint
from onefile_rl.protocol import Run, Script

NO_ROOM = {errno.ENOSPC, errno.EFBIG, errno.EDQUOT}


@contextmanager
def as_run_errors(script: Script) -> Iterator[None]:
    try:
        yield
    except CommandError as error:
        raise script.RunError(" ".join(str(error).splitlines())) from error


@contextmanager
def explained(script: Script, args: Any, find_run: Callable[[], Run | None]) -> Iterator[None]:
    try:
        with chart_thread_silenced():
            yield
    except BaseException as error:
        run = find_run()
        if run and not args.resume:
            with suppress(OSError):
                run.folder.rmdir()  # only if nothing was saved
        if isinstance(error, OSError) and error.errno in (errno.EPIPE, errno.EIO) and not can_print("\n"):
            if isinstance(error.__context__, SystemExit):  # the terminal closed, and its signal said so
                raise error.__context__ from None
            raise SystemExit(141) from None  # as after `| head`, where other programs get SIGPIPE
        if cause := cause_of(error, args, run):
            raise CommandError(cause) from error
        if run and hasattr(run, "writer") and type(error) is script.RunError and not args.quiet:
            with suppress(CommandError):
                can_print(
                    f"The checkpoint that stays is of step {read_checkpoint(run.folder)['global_step']}\n"
                )
        elif run and hasattr(run, "writer") and type(error) is not script.RunError:
            can_print(f"To continue: {resume_command(script, run)}\n")
        raise


def cause_of(error: BaseException, args: Any, run: Run | None) -> str | None:
    """None leaves the error as it is, such as one from the user's env."""
    folder = run.folder if run else args.eval
    if isinstance(error, OSError) and folder:
        ours, failed = os.path.abspath(folder), os.path.abspath(str(error.filename))
        is_ours = error.filename and (failed.startswith(ours) or ours.startswith(failed))
        if is_ours or error.errno in NO_ROOM:
            return f"cannot write {error.filename or folder}: {error.strerror}"
    if isinstance(error, pickle.PickleError) and run:
        advice = "keep only tensors, numbers, text, lists and dicts in each state_dict()"
        return f"the checkpoint could not be read back, so it was not saved: {advice}"
    if isinstance(error, ValueError) and "(expected 5, got 4)" in str(error):  # from inside a wrapper
        return "old Gym API: the env's step must return (obs, reward, terminated, truncated, info)"
    is_torchs = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    if is_torchs or isinstance(error, MemoryError | torch.OutOfMemoryError):
        names = [
            name for name in ("hidden_sizes", "lstm_size", "num_envs", "num_steps") if name in vars(args)
        ]
        return "out of memory, with " + ", ".join(f"{name} {getattr(args, name)}" for name in names)
    return None


def can_print(text: str) -> bool:
    """Try to. If nobody reads any more, discard what follows, or Python would complain as it exits."""
    try:
        print(text, end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return False
    return True


def resume_command(script: Script, run: Run) -> str:
    folder = ("./" if str(run.folder).startswith("-") else "") + str(run.folder)
    words = [sys.executable, script.FILE, "--resume", folder]
    if ":" in run.args.env_id:  # code that only the user can vouch for
        words += ["--env-id", run.args.env_id]
    if wrappers := run.settings.get("wrappers"):
        words += ["--wrappers", *wrappers]
    words += ["--track"] * run.args.track
    if teams.size(script) > 1:
        return teams.resume_command(script, words[1:])
    return (subprocess.list2cmdline if sys.platform == "win32" else shlex.join)(words)


@contextmanager
def chart_thread_silenced() -> Iterator[None]:
    """TensorBoard's thread prints a traceback on a full disk, and then raises the same error in ours."""
    usual = threading.excepthook

    def report(failure: Any) -> None:
        is_charts = type(failure.thread).__module__.startswith("tensorboard")
        if not (is_charts and isinstance(failure.exc_value, OSError)):
            usual(failure)

    threading.excepthook = report
    try:
        yield
    finally:
        threading.excepthook = usual
