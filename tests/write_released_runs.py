"""Writes the run directories that the upgrade is tested on, with the scripts of a release.

python tests/write_released_runs.py CHECKOUT_OF_12bee81 1
python tests/write_released_runs.py CHECKOUT_OF_9b4af20 2
"""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

TINY = {
    "total_timesteps": 63, "hidden_sizes": (8, 8), "buffer_size": 40, "batch_size": 10, "learning_starts": 10,
    "train_frequency": 1, "num_envs": 2, "num_steps": 5, "num_minibatches": 2, "n_atoms": 5, "eval_episodes": 4,
    "eval_frequency": 0, "gamma": 0.9, "embedding_size": 8, "memory_size": 8,
}  # fmt: skip
BOX = "Box(2, 6, (2,))"
IMAGE = "Box(0, 200, (8, 8, 2), np.uint8)"
PONG = {"env_id": "ALE/Pong-v5", "env_kwargs": {"max_episode_steps": 60}}
STACK = {"wrappers": {"FrameStackObservation": {"stack_size": 3}}}
EXTRA_RUNS = {  # by format and directory name: the environment's arguments and the settings that differ from TINY
    1: {
        "dqn-image": ({"obs": IMAGE}, {}),
        "rainbow-image": ({"obs": IMAGE}, {"buffer_size": 100}),
        "sac_discrete-image": ({"obs": IMAGE}, {}),
        "a2c-image": ({"obs": "Box(0, 1, (8, 8), bool)"}, {}),
        "ppo-floats": ({"obs": "Box(0, 255, (8, 8, 1))", "actions": BOX}, {}),
        "td3-dict": ({"obs": "Dict(a=Box(0, 255, (8, 8), np.uint8), b=Discrete(2))"}, {}),
        "td3-untrained": ({}, {"learning_starts": 100}),
        "dqn-atari": ({}, PONG | {"hidden_sizes": (), "learning_starts": 100}),
    },
    2: {
        "rainbow-stack": ({"obs": IMAGE}, STACK),
        "dqn-dict": ({"obs": f"Dict(a=Discrete(2), b={IMAGE})"}, {"eval_frequency": 20}),
        "pqn-image": ({"obs": IMAGE}, {"normalize_obs": False}),
        "ppo-box": ({"actions": BOX}, {"compile": True}),
        "masked_ppo": ({"actions": "MultiDiscrete([2, 3])"}, {"wrappers": {"envs:AllowAll": {}}}),
        "td7": ({}, {"target_network_frequency": 20}),
    },
}


def main(checkout, checkpoint_format):
    sys.path.insert(0, checkout)
    runs = {path.stem: ({}, {}) for path in Path(checkout).glob("*.py")} | EXTRA_RUNS[checkpoint_format]
    archive_path = Path(__file__).resolve().with_name(f"format{checkpoint_format}.tar.xz")
    with tempfile.TemporaryDirectory() as output_directory, tarfile.open(archive_path, "w:xz") as archive:
        os.chdir(output_directory)
        for name, (kwargs, overrides) in sorted(runs.items()):
            script = __import__(name.split("-")[0])
            spaces = {"actions": BOX if script.Args.env_id == "HalfCheetah-v4" else "Discrete(3)"}
            spaces["obs"] = "Discrete(5)" if name == "q_learning" else "Box(90, 110, (3,))"
            settings = TINY | {"env_id": "envs:Judge-v0", "env_kwargs": spaces | kwargs, "run_dir": name} | overrides
            script.train(
                script.Args(**{flag: settings[flag] for flag in settings.keys() & script.Args.__annotations__})
            )
            archive.add(name, filter=lambda info: None if "tfevents" in info.name else info)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
