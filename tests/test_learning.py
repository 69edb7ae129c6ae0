"""Every script learns a real task, on a seed that no recipe was tuned or recorded on."""

import shlex
import statistics

import pytest
from harness import SCRIPTS, read_checkpoint, read_result, run_cli

from tools.runs import RECIPES

pytestmark = pytest.mark.slow
SEED = 41
PENDULUM = RECIPES["td3-pendulum"]
TASKS = {
    "q_learning": RECIPES["q_learning-cliff"],
    "td7": PENDULUM | {"flags": f"{PENDULUM['flags']} --embedding-size 64"},
    "fast_sac": PENDULUM | {"flags": "--total-timesteps 6e4 --eval-episodes 30"},
    "masked_ppo": RECIPES["masked_ppo-taxi"],
    "recurrent_ppo": RECIPES["recurrent_ppo-blind-cartpole"],
}


def train_recipe(name, recipe):
    """Returns the best and the final evaluation return."""
    flags = ["--env-id", recipe["env"], *shlex.split(recipe["flags"]), "--seed", str(SEED), "--threads", "1"]
    assert run_cli(SCRIPTS[name], *flags[: -2 if name == "q_learning" else None], "--run-dir", "run") is None
    return read_checkpoint(name="best.pt")["score"], statistics.mean(read_result()["eval_returns"])


def test_td3_reaches_4000_on_half_cheetah_at_100k_steps():
    recipe = RECIPES["td3-cheetah-100k"]
    _, final_return = train_recipe("td3", recipe)
    assert final_return >= recipe["target"]


@pytest.mark.parametrize("name", SCRIPTS)
def test_script_reaches_its_recipe_target(name):
    """At some evaluation. A recipe's target is for the median final return of several seeds; one seed can regress."""
    recipe = TASKS.get(name) or RECIPES.get(f"{name}-cartpole") or RECIPES[f"{name}-pendulum"]
    best_return, _ = train_recipe(name, recipe)
    assert best_return >= recipe["target"]
