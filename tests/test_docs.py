"""The docs' generated blocks are current, their links and names exist, and their commands run."""

import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest
from harness import CHILD_ENV, ROOT, SCRIPTS, format_flags, get_definitions, has_field, run_cli, run_python

from benchmarks import report
from tools.runs import RECIPES

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in [*report.list_pages(), ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
}


def list_anchors(path):
    """The anchors that GitHub derives from the page's headings."""
    headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_generated_blocks_are_current():
    stale_pages = [page for page, content in PAGES.items() if report.render_page(content) != content]
    assert not stale_pages, "run python -m benchmarks.report"


def test_links_resolve_to_files_and_anchors():
    for page, content in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", content):
            path = (ROOT / page).parent / target if target else ROOT / page
            assert path.exists(), f"{page} links to {target}"
            assert not anchor or anchor in list_anchors(path), f"{page} links to {target}#{anchor}"


def test_algorithm_pages_name_existing_definitions():
    for script_name, script in SCRIPTS.items():
        page = f"docs/algorithms/{script_name}.md"
        names = set(re.findall(r"\| `([\w.]+)` \|$", PAGES[page], re.MULTILINE))
        assert names and not names - get_definitions(script).keys(), page
        assert page in PAGES["README.md"]


def test_recipes_have_valid_flags():
    for recipe in RECIPES.values():
        script = SCRIPTS[recipe["script"].removesuffix(".py")]
        assert script.resolve_args(script.parse_args(["--env-id", recipe["env"], *shlex.split(recipe["flags"])]))


def make_short_run_flags(script, step_count):
    settings = {"eval_episodes": 1, "learning_starts": 90, "num_steps": 8, "buffer_size": 500}
    settings["total_timesteps"] = step_count
    return format_flags({name: value for name, value in settings.items() if has_field(script, name)})


def run_shortened_command(tokens, step_count):
    if tokens[0] == "cp":
        shutil.copy(ROOT / tokens[1], tokens[2])
    elif script := SCRIPTS.get(tokens[1].removesuffix(".py")):
        atari_flags = ["--env-kwargs", '{"max_episode_steps": 200}'] if "Pong" in shlex.join(tokens) else []
        assert run_cli(script, *tokens[2:], *make_short_run_flags(script, step_count), *atari_flags) is None
    else:
        if "sweep" in tokens[1]:
            flags = next((token for token in tokens if token.startswith("--flags=")), "--flags=")
            short_run_flags = shlex.join(make_short_run_flags(SCRIPTS["dqn"], step_count))
            tokens = [*tokens, f"{flags} {short_run_flags}", "--seeds", "1"]
        run_python(ROOT / tokens[1], *tokens[2:])


@pytest.mark.parametrize("page", ["docs/usage.md", "docs/environments.md", "docs/tools.md", "docs/research.md"])
def test_page_commands_run_in_order(page, monkeypatch):
    for extra in ("ale_py", "matplotlib", "pygame", "onnxruntime", "onnxscript", "wandb"):
        pytest.importorskip(extra)
    step_count = 100
    monkeypatch.syspath_prepend(Path.cwd())
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", PAGES[page], re.DOTALL):
        if filename_match := re.match(r"# (\w+\.py)\n", code):  # a file for the reader to save
            Path(filename_match[1]).write_text(code, "utf-8")
            importlib.invalidate_caches()
        elif language == "python":
            run_python("-c", code, env=CHILD_ENV | {"PYTHONPATH": str(ROOT)})
        else:
            for line in code.replace("\\\n", "").splitlines():
                step_count += 10  # so that --resume extends the previous run
                run_shortened_command(shlex.split(line), step_count)
    assert list(Path("runs").rglob("result.json"))
    if page == "docs/tools.md":
        (wandb_log,) = Path("wandb").glob("offline-run-*/*.wandb")
        assert b"eval/episodic_return" in wandb_log.read_bytes()
    if page == "docs/research.md":
        assert Path("td3_mean.py").read_bytes() != SCRIPTS["td3"].SOURCE and Path("mean.png").exists()
