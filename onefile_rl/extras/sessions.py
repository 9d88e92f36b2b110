"""One call of `train` or `evaluate`, from its settings to its last word."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onefile_rl.console import IS_MUTED, CommandError, notify
from onefile_rl.extras import failures, general, inspection, settings, sizes, teams, video
from onefile_rl.extras.compiling import Compiler
from onefile_rl.protocol import Run, Script

CURRENT: ContextVar["Session"] = ContextVar("session")
IS_EVALUATING = ContextVar("is_evaluating", default=False)
RANDOM_STREAMS = threading.RLock()  # every script in a process draws from the same global ones


@dataclass
class Session:
    script: Script
    args: Any
    findings: inspection.Findings = field(default_factory=inspection.Findings)
    run: Run | None = None
    compiler: Compiler | None = None

    @property
    def folder(self) -> Path:
        return self.run.folder if self.run else Path(self.args.eval)

    def compiled(self, function: Callable, agent: Any) -> Callable:
        if self.compiler is None:
            assert self.run
            self.compiler = Compiler(agent, self.run.optimizer, self.args)
            self.run.resources.callback(self.compiler.close)
        return self.compiler.faster(function)


def current() -> Session:
    return CURRENT.get()


def vouched_for(folder: str | Path) -> Any:
    """The settings of the session that is opening this folder, which have passed the trust rule already."""
    args = session.args if (session := CURRENT.get(None)) else None
    opened = args and (args.resume or args.init_from or args.eval)
    return args if opened and Path(opened) == Path(folder) else None


@contextmanager
def evaluating() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(IS_EVALUATING.reset, IS_EVALUATING.set(True))
        yield


@contextmanager
def begin(script: Script, args: Any) -> Iterator[Session]:
    with ExitStack() as stack:
        if not RANDOM_STREAMS.acquire(blocking=False):
            notify("waiting for another thread's run to end; use processes to train side by side")
            RANDOM_STREAMS.acquire()
        stack.callback(RANDOM_STREAMS.release)

        is_follower = teams.is_follower(script)
        stack.callback(IS_MUTED.reset, IS_MUTED.set(is_follower))
        session = Session(script, teams.complete(script, args))
        stack.callback(CURRENT.reset, CURRENT.set(session))
        stack.enter_context(
            failures.explained(script, session.args, lambda: None if is_follower else session.run)
        )
        look_over(session)
        yield session
        sys.stdout.flush()  # a closed pipe shows only now


def look_over(session: Session) -> None:
    """Before the script seeds the random streams, so that nothing here changes what it learns."""
    script, args = session.script, session.args
    if args.eval and not IS_EVALUATING.get():
        raise CommandError("train() does not take eval: call evaluate(folder) or load_policy(folder)")
    if not settings.device_works(args.device):
        raise CommandError(f"--device {args.device} is not available here; try --device cpu")
    if not general.is_general(script):  # whose env may start only once, and is looked over then
        session.findings = inspection.inspect_env(script, args)
        if not args.eval:
            sizes.check_memory(args, session.findings.bytes_per_step)
    if args.capture_video:
        video.check_filming(script, args)
