"""Copy shared code from its home script into the others, so that it is edited once.

    python tools/sync.py           # rewrite the copies
    python tools/sync.py --check   # only show how they differ, and fail if they do

Each script in COPIES follows one home. In the algorithm's sections, a definition that both have is
copied. In the plumbing, and among the run's flags, a copy also gains what its home gains. A statement
marked "# Workers:" is the copy's own addition, and stays where it is.
"""

import ast
import difflib
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import tyro

ROOT = Path(__file__).resolve().parent.parent
PLUMBING = {"Environments", "Workers", "Compiling", "Runs"}
# Each script has its own default for these, and shares their help.
OWN_DEFAULTS = {
    *("env_id", "total_timesteps", "exp_name", "num_envs", "num_steps", "norm_obs", "norm_reward"),
    *("learning_rate", "anneal_lr", "update_epochs", "num_minibatches", "clip_coef", "ent_coef"),
    *("activation", "gamma"),
}


@dataclass
class Copy:
    """Names are separated by spaces. One that ends in a dot stands for a class or section and all in it."""

    home: str
    own: str  # definitions that differ from the home's, or that the home does not have
    lacks: str = ""  # the home's plumbing that this script does without
    edits: dict[str, str] = field(default_factory=dict)  # replacements in the home's text
    borrows: dict[str, str] = field(default_factory=dict)  # other homes, and what comes from each
    numbers_details: bool = True  # only PPO has "Detail N"


POLICY = "Agent Agent.__init__ Agent.draw_noise Agent.act Agent.forward RolloutBuffer.__init__ make_agent"
WITHOUT_COMPILE = {"        if self.args.compile:\n            _hurry_adam(self.optimizer)\n": ""}
# A home comes before its copies.
COPIES = {
    "ppo_continuous.py": Copy("ppo.py", own=f"{POLICY} SCRIPT ActionMap."),
    "trpo.py": Copy(
        "ppo_continuous.py",
        own=f"{POLICY} SCRIPT ActionMap. Args.norm_adv collect_rollout Batch. make_batch update train "
        "check_learning POSITIVE_SETTINGS _critic_gradient=",
        lacks="remake_batch compute_gradient=",
        numbers_details=False,
    ),
    "reinforce.py": Copy(
        "trpo.py",
        own="SCRIPT Args.total_timesteps Args.num_steps Args.norm_adv Agent Agent.__init__ RolloutBuffer. "
        "collect_rollout update train Envs. check_learning POSITIVE_SETTINGS",
        lacks="Args.compile Compiling. make_flat_env SerialEnvs. _ProcessEnvs. _serve_env _WORKER_PATIENCE "
        "_WorkerError",
        edits=WITHOUT_COMPILE,
    ),
    "variants/dppo.py": Copy(
        "ppo_continuous.py",
        own="SCRIPT Args.total_timesteps Args.num_envs Args.num_steps Agent.forward RolloutBuffer.__init__ "
        "collect_rollout make_batch ppo_loss update train Workers. RunningMoments.share check_learning "
        "POSITIVE_SETTINGS Run.__init__ Run.record main",
        lacks="Args.compile Compiling.",
        edits={
            **WITHOUT_COMPILE,
            "load_checkpoint(source)": "load_checkpoint(source, together=True)",
            "load_checkpoint(folder)\n": "load_checkpoint(folder, together=True)\n",
            "(folder: str | Path) -> dict": "(folder: str | Path, together: bool = False) -> dict",
            "    if args.capture_video:\n": "    if args.capture_video and rank() == 0:\n",
            "yield prepare(args, training)": "yield _resumed_if_restarted(prepare(args, training))",
            "def record(": "def write(",
            "steps], size)": "steps], size * (rank() + 1))[-size:]",
            '"Training on {': '"Training {num_workers()} x {',
        },
    ),
    "variants/ppo_general.py": Copy(
        "ppo_continuous.py",
        own="SCRIPT POSITIVE_SETTINGS Args Args.total_timesteps Args.num_envs Args.num_steps Args.norm_obs "
        "Args.norm_reward Args.learning_rate Args.update_epochs Args.num_minibatches Args.ent_coef Agent. "
        "RolloutBuffer.__init__ as_rows collect_rollout Batch.obs make_batch minibatches make_agent "
        "_parts_of _nest _ActionTree. _row _find_mask _check_masks _MaskedEnv. _as_image Translator. "
        "_is_batched _is_envpool _make_batched _trial_env _flatten_batch _BatchedEnvs. Envs. Policy "
        "Policy.__init__ Policy.reset Policy.forward Policy._act _play_batched play_episodes _naming "
        "_fill_defaults _check_features",
        edits={
            "envs.obs_size, envs.action_size)": "envs.blank, envs.action_size)",
            "check_step_api(env: gym.Env)": "check_step_api(env: gym.Env, wrapped: gym.Env)",
            "env.action_space.seed(0)": "if _find_mask(wrapped, *wrapped.reset(seed=0)) is not None:\n"
            "        return  # a random action might be illegal\n    env.action_space.seed(0)",
            ": use variants/ppo_general.py": ": recode them with --wrappers",
            "(wrapped, gym.Env)": "(wrapped, gym.Env | gym.vector.VectorEnv)",
            "_wrap(env: gym.Env, text: str) -> gym.Env": "_wrap(env: Any, text: str) -> Any",
            "(found, gym.Env)": "(found, gym.Env | gym.vector.VectorEnv)",
            "    return FlatEnv(make_env(args)": "    env = make_env(args)\n"
            "    return FlatEnv(_MaskedEnv(env, args) if args.action_masks else env",
            '_ENV_SETTINGS = {"env_id"': '_ENV_SETTINGS = {"batched", "action_masks", "env_id"',
            '        settings["env_kwargs"] = asked["env_kwargs"]': "        settings |= "
            '{name: asked[name] for name in ("env_kwargs", "batched", "action_masks")}',
            "    check_ranges(args)\n": "    args = _fill_defaults(args)\n    check_ranges(args)\n",
            "    check_learning(args)\n": "    check_learning(args)\n    _check_features(args)\n",
        },
        borrows={"trpo.py": "ActionMap."},
    ),
    "ppo_atari.py": Copy(
        "ppo.py",
        own="Agent. RolloutBuffer.__init__ Args.env_id Args.num_envs Args.device Args.num_threads "
        "collect_rollout minibatches update train find_game describe_protocol make_games make_agent Envs. "
        "Policy. play_episodes SCRIPT POSITIVE_SETTINGS check_learning check_video _check_spaces "
        "_keep_freed_memory",
        lacks="Environments. remake_batch _hurry_adam",
        edits={
            "    if folder:\n        _check_saved_code(merged, set(base) - given, folder)\n": "",
            "    if needs_env:\n        _check_saved_code(args, _ENV_SETTINGS, Path(run_dir))\n": "",
            '("act", "forward", "value")': '("act",)',
            "else:\n            score_run": 'elif os.environ.get("RANK", "0") == "0":\n            score_run',
        },
        borrows={
            "ppo.py": "_pick_numbers",
            "variants/dppo.py": "Workers. average_gradients merge_saved_settings prepare _prepared "
            "load_checkpoint Run._restore Run._start Run._note Run.__enter__ Run.__exit__ Run._say_goodbye "
            "Run.record Run.write",
        },
    ),
}


@dataclass
class Part:
    """A definition, a class's first lines or a section's banner, with the comments above it."""

    name: str
    section: str
    above: str
    code: str

    def is_in(self, names: str) -> bool:
        return not {self.name, f"{self.name.split('.')[0]}.", f"{self.section}."}.isdisjoint(names.split())


def split(text: str) -> tuple[str, str, list[Part]]:
    """A script's header, its imports, and the rest."""
    lines, parts = text.splitlines(keepends=True), list[Part]()
    _docstring, *body = ast.parse(text).body
    imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
    first = end = imports[-1].end_lineno or 0
    section = ""

    def add(name: str, node: ast.stmt, last_line: int | None) -> None:
        nonlocal end, section
        start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
        above = "".join(lines[end:start])
        if banner := re.match(r"\s*# ---- (\w+) -+\n(#.*\n)*", above):
            section, above = banner[1], above[banner.end() :]
            parts.append(Part(f"{section} banner", section, "", banner[0]))
        end = last_line or 0
        parts.append(Part(name, section, above, "".join(lines[start:end])))

    def name_of(node: ast.stmt) -> str:
        name = getattr(node, "name", None) or re.split(r"[:=,(]", lines[node.lineno - 1])[0].strip()
        return f"{name}=" if any(part.name == name for part in parts) and not node.col_offset else name

    for node in body[len(imports) :]:
        if not isinstance(node, ast.ClassDef):
            add(name_of(node), node, node.end_lineno)
            continue
        has_docstring = ast.get_docstring(node) is not None
        add(node.name, node, node.body[0].end_lineno if has_docstring else node.lineno)
        for member in node.body[has_docstring:]:
            add(f"{node.name}.{name_of(member)}", member, member.end_lineno)
    return "".join(lines[: imports[0].lineno - 1]), "".join(lines[imports[0].lineno - 1 : first]), parts


def with_additions(home: str, old: str) -> str:
    """The home's code, with the old copy's marked statements back after the lines that they followed."""
    shared, additions = [], dict[int, str]()
    statement = r"^( *)(?:# Workers: .*\n.*|\S.*  # Workers: .*)\n(?:\1 .*\n)*"
    for piece in re.finditer(f"{statement}|.*\n", old, re.MULTILINE):
        if piece[1] is None:
            shared.append(piece[0])
        else:
            additions[len(shared)] = additions.get(len(shared), "") + piece[0]
    lines = home.splitlines(keepends=True)
    matches = difflib.SequenceMatcher(None, shared, lines, autojunk=False).get_opcodes()
    for place, text in sorted(additions.items(), reverse=True):
        tag, start, _, new_start, new_end = next(match for match in matches if place <= match[2])
        lines.insert(new_start + place - start if tag == "equal" else new_end, text)
    return "".join(lines)


def without_detail_marks(text: str) -> str:
    text = re.sub(r" \(details? [\d, ]+\)", "", text)
    marks = r"(^ *)?# (?:Detail \d+|Unlike baselines): (\w)"
    return re.sub(
        marks, lambda m: f"# {m[2]}" if m[1] is None else f"{m[1]}# {m[2].upper()}", text, flags=re.M
    )


def copy_into(text: str, copy: Copy, texts: dict[str, str]) -> str:
    sources = {name: texts[name] for name in [copy.home, *copy.borrows]}
    for old, new in copy.edits.items():
        if not any(old in source for source in sources.values()):
            raise ValueError(f"{copy.home} no longer has {old!r}, which the edits in COPIES replace")
        sources = {name: source.replace(old, new) for name, source in sources.items()}
    home_text = sources[copy.home]
    _, imports, originals = split(home_text if copy.numbers_details else without_detail_marks(home_text))
    originals = [part for part in originals if not part.is_in(copy.lacks)]
    for other, names in copy.borrows.items():
        _, more_imports, others = split(sources[other])
        imports += more_imports
        borrowed = {part.name: part for part in others if part.is_in(names)}
        originals = [borrowed.pop(part.name, part) for part in originals] + [*borrowed.values()]

    header, own_imports, parts = split(text)
    known = {part.name for part in originals}
    for part in parts:
        if part.section in PLUMBING and not (
            part.name in known or part.is_in(copy.own) or "banner" in part.name
        ):
            raise ValueError(f"its home has no {part.name}: delete it, or list it as its own in COPIES")

    place, among_run_flags = 0, False
    for original in originals:
        present = [part.name for part in parts]
        among_run_flags = original.section == "Settings" and (
            among_run_flags or "# The run" in original.above
        )
        if original.name in present:
            place = present.index(original.name)
            if not original.is_in(copy.own):
                parts[place] = updated(parts[place], original)
        elif (original.section in PLUMBING or among_run_flags) and not original.is_in(copy.own):
            while (
                "." not in original.name and place + 1 < len(parts) and parts[place + 1].code.startswith(" ")
            ):
                place += 1  # past the end of a class
            place += 1
            parts.insert(place, original)
    return header + own_imports + imports + "".join(part.above + part.code for part in parts)


def updated(part: Part, original: Part) -> Part:
    code = original.code if "# Workers:" in original.code else with_additions(original.code, part.code)
    if part.section != "Settings":
        return Part(part.name, part.section, original.above, code)
    if part.name.removeprefix("Args.") in OWN_DEFAULTS:
        code = part.code.split("  # ")[0] + "  # " + code.split("  # ", 1)[1]
    return Part(part.name, part.section, part.above, code)  # flags are grouped differently in each script


def tidy(text: str, path: Path) -> str:
    """Drop the imports that a copy does not need, and rewrap what an edit lengthened."""
    for command in (["check", "--select", "I,F401", "--fix-only"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--quiet", "--stdin-filename", str(path)]
        text = subprocess.check_output(ruff, input=text, encoding="utf-8")
    return text


def main(check: bool = False, root: Path = ROOT) -> None:
    """
    Args:
        check: change nothing, and fail with a diff if a copy has drifted
        root: the checkout
    """
    before = {name: (root / name).read_text(encoding="utf-8") for name in ["ppo.py", *COPIES]}
    texts = dict(before)
    for name, copy in COPIES.items():
        try:
            texts[name] = tidy(copy_into(texts[name], copy, texts), root / name)
        except (ValueError, SyntaxError, subprocess.CalledProcessError) as error:
            sys.exit(f"error: {name}: {error}")
    changed = [name for name in COPIES if texts[name] != before[name]]
    for name in changed:
        if check:
            old, new = (side[name].splitlines(keepends=True) for side in (before, texts))
            sys.stdout.writelines(
                difflib.unified_diff(old, new, name, f"{name} as {COPIES[name].home} has it")
            )
        else:
            (root / name).write_text(texts[name], encoding="utf-8")
            print(f"rewrote {name}")
    if check and changed:
        sys.exit("error: copies have drifted. Make the change in its home script, then run tools/sync.py")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
