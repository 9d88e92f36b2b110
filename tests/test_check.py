"""`onefile-rl check FILE` tells a sound script from a faulty one, and both from one that crashes."""

import os
import re
import shutil
from pathlib import Path

import check_rates
import pytest

from helpers import ROOT, TESTS, Command

CASES = check_rates.read_cases()


def check(*words, **environment):
    return Command(ROOT / "onefile_rl" / "__main__.py", "check", *words, **environment).wait()


def only(*properties):
    """Setup that leaves out the other probes, but for the first, to keep a test short."""
    return (
        f"import onefile_rl.check.examine as e; e.PROBES = [p for p in e.PROBES if p.about in {properties}]"
    )


def having(status, command):
    """The properties on the lines with this status."""
    return [line[8:23].strip() for line in command.stdout.splitlines() if line.startswith(status)]


def test_a_sound_gaussian_passes():  # test_recipes.py puts a discrete policy through every probe
    command = check("ppo-continuous", setup=only("alignment", "spread")).succeeds()
    assert {"bounds", "dimensions", "spread"} <= set(having("passed", command))
    assert command.stdout.endswith("No fault found, with continuous actions.\n")


@pytest.mark.parametrize("bug", ["greedy-actions", "loss-sign", "old-log-probs-recomputed"])
def test_a_planted_bug_is_named_first_with_its_usual_causes(bug):
    command = check(CASES[bug].write(Path()), setup=only("clip"))
    assert command.status == 1, command.stdout + command.stderr
    assert having("FAILED", command)[0] == CASES[bug].about
    assert re.search(
        rf"Fault: {CASES[bug].about}\. .+ but .+ Usual causes: ", " ".join(command.stdout.split())
    )


def test_a_slow_optimizer_that_heads_the_right_way_is_given_a_higher_rate():
    command = check(CASES["sgd"].write(Path()), "--seed", 9, setup=only()).succeeds()  # 42% to 60% at first
    assert "direction" in having("passed", command)


def test_a_cause_comes_before_its_echo():
    edit = (" * self.log_std.exp().cpu()", " * self.log_std.exp().cpu() * 0.1")
    script = check_rates.Case("narrow", script="ppo_continuous", edits=[edit]).write(Path())
    output = check(script, setup=only("clip", "log-probs")).stdout
    assert 0 < output.index("Fault: log-probs.") < output.index("Perhaps its echo: clip.")


def test_a_strangers_script_needs_no_adaptor_and_leaves_no_files():
    for folder in ("my code", "temporary"):
        os.mkdir(folder)
    script = shutil.copy(TESTS / "foreign_ppo.py", "my code")
    setup = "import tempfile; tempfile.tempdir = None"
    command = check(script, setup=setup, TMPDIR=os.path.abspath("temporary"))
    assert (command.status, having("FAILED", command)) == (1, ["time limits"]), command.stdout
    assert "entropy        the script has no --ent-coef" in command.stdout
    left = {path.name for path in Path().rglob("*") if not path.name.startswith("command-")}
    assert left == {"my code", "foreign_ppo.py", "temporary"}


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (("import json\n", "import json(\n"), "SyntaxError"),
        (("import json\n", "import no_such_module\n"), "No module named 'no_such_module'"),
        (("entropies.mean()", "entropie.mean()"), "name 'entropie' is not defined (line "),
        (("entropies.mean()", "entropies.mean() * np.nan"), "NaN"),
        (("    gamma: float", "    discount: float"), "lists no --gamma"),
    ],
)
def test_a_crash_is_no_fault_and_gives_the_scripts_own_error(edit, cause):
    command = check(check_rates.Case("broken", edits=[edit]).write(Path()))
    assert command.is_refused(cause).status == 2 and not having("FAILED", command)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["ppo", "--", "--activation", "sine"], "sine"),
        (["ppo-atari"], "not a game"),
        (["missing.py"], "no such script"),
        ([], "either a script or --env-id"),
    ],
)
def test_what_cannot_be_checked_says_why(words, cause):
    assert check(*words).is_refused(cause).status == 2


def test_the_benchmarks_edits_still_fit_the_scripts():
    for case in CASES.values():
        source = case.write(Path()).read_text()
        compile(source, case.name, "exec")
        assert all(new in source for _, new in case.edits)


def test_the_manual_gives_the_measured_rates(capsys):
    check_rates.summarize(CASES, check_rates.read_results(check_rates.Args.results))
    figures = re.findall(r"\d+ of \d+", capsys.readouterr().out)
    assert len(figures) == 2 and all(figure in (ROOT / "docs" / "check.md").read_text() for figure in figures)
