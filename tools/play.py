"""Evaluates a run's checkpoint, renders it in a window or records a video.

python tools/play.py RUN
python tools/play.py RUN --best --env-kwargs '{"g": 12}'
python tools/play.py RUN --watch
python tools/play.py RUN --video out.gif

It runs the script that is saved in RUN, so use it only on directories whose code you trust.
"""

import json
import os
import random
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from PIL import Image

if not __package__:  # run as a file
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    __package__ = "tools"

from .runs import load_run, require_packages, require_select_action, run_tool


class VideoRecorder(gym.Wrapper):
    """Records the start of the first episode, at no more than 50 frames per second."""

    def __init__(self, env: gym.Env, step_rate: float, seconds: float, width: int) -> None:
        super().__init__(env)
        self.steps_per_frame = int(np.ceil(step_rate / 50))
        self.fps = step_rate / self.steps_per_frame
        self.remaining_steps = max(round(step_rate * seconds), 1)
        self.width = width
        self.frames: list[Image.Image] = []
        if renderer := getattr(env.unwrapped, "mujoco_renderer", None):
            with suppress(KeyError):  # MuJoCo's default camera is fixed, so the robot would leave the frame
                renderer.camera_id = renderer.model.camera("track").id

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if self.remaining_steps > 0 and (not self.frames or self.remaining_steps % self.steps_per_frame == 0):
            pixels: Any = self.render()
            if pixels is None:
                sys.exit("error: this environment renders nothing with render_mode rgb_array")
            frame = Image.fromarray(to_uint8(np.asarray(pixels)))
            width = self.width or max(frame.width, 160)
            size = [max(round(side * width / frame.width / 2), 1) * 2 for side in frame.size]  # H.264 needs even sides
            self.frames.append(frame.resize((size[0], size[1]), Image.Resampling.BOX))
        self.remaining_steps = 0 if terminated or truncated else self.remaining_steps - 1
        return obs, reward, terminated, truncated, info

    def save(self, path: Path) -> None:
        if path.suffix.lower() == ".gif":
            duration = round(1000 / self.fps, -1)  # a GIF counts in hundredths of a second
            self.frames[0].save(path, save_all=True, append_images=self.frames[1:], duration=duration, loop=0)
        else:
            import imageio.v2 as imageio

            imageio.mimwrite(path, [np.asarray(frame) for frame in self.frames], fps=self.fps, macro_block_size=2)


def to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Integer pixels span 0 to 255. So do floats, unless none is above 1."""
    has_unit_range = pixels.dtype.kind in "fb" and pixels.max() <= 1
    return (pixels * 255.0 if has_unit_range else pixels).clip(0, 255).round().astype(np.uint8)


def get_step_rate(env: gym.Env) -> float:
    if hasattr(env.unwrapped, "ale") and env.has_wrapper_attr("frame_skip"):
        return 60 / env.get_wrapper_attr("frame_skip")  # Atari's render_fps ignores the frame skip
    return env.metadata.get("render_fps", 30)


def main(
    run: Path,
    /,
    episodes: int | None = None,
    seed: int | None = None,
    best: bool = False,
    sample: bool = False,
    env_kwargs: str = "{}",
    watch: bool = False,
    video: Path | None = None,
    seconds: float = 20,
    width: int = 0,
) -> None:
    """Evaluates the deterministic policy in a run's checkpoint. This runs the script that is saved in the directory.

    Args:
        run: a run directory.
        episodes: the number of episodes; by default the run's --eval-episodes, or 1 with --watch or --video.
        seed: for the episodes; by default the run's, which repeats its evaluation.
        best: play the agent of the best evaluation, not the last.
        sample: sample the actions, as at the end of training.
        env_kwargs: arguments for the environment, as JSON, which override the run's own.
        watch: show the episodes in a window.
        video: record the first episode to this .gif or .mp4. It needs no display.
        seconds: the video's maximum duration.
        width: of the video in pixels; 0 keeps the environment's.
    """
    if (episodes is not None and episodes < 1) or (seed or 0) < 0 or width < 0 or not 0 < seconds < 1e6:
        sys.exit("error: --episodes and --seconds must be above 0, and --seed and --width 0 or more")
    if video and (watch or video.suffix.lower() not in (".gif", ".mp4") or not video.parent.is_dir()):
        sys.exit("error: --video takes a .gif or .mp4 in an existing directory, and cannot be combined with --watch")
    if video and video.suffix.lower() == ".mp4":
        require_packages("'imageio[ffmpeg]'", "imageio_ffmpeg")
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"} & set(os.environ):
        if watch:
            sys.exit("error: there is no display to watch on; use --video")
        if video:
            os.environ.update({"MUJOCO_GL": "egl", "SDL_VIDEODRIVER": "dummy"} | dict(os.environ))

    overrides = None
    with suppress(ValueError):
        overrides = json.loads(env_kwargs)
    if not isinstance(overrides, dict):
        sys.exit(f"""error: --env-kwargs takes an object like '{{"g": 9.8}}', not {env_kwargs}""")
    if watch or video:
        overrides["render_mode"] = "human" if watch else "rgb_array"

    script, args, env, agent = load_run(run, best, **overrides)
    if best or not (run / "result.json").is_file():
        saved = torch.load(run / ("best.pt" if best else "checkpoint.pt"), "cpu", weights_only=True, mmap=True)
        print(f"The agent of step {saved['step']:,}, of {args.total_timesteps:,}")
    args.eval_episodes = episodes or (1 if watch or video else args.eval_episodes)
    args.seed = args.seed if seed is None else seed
    if video:
        env.env = recorder = VideoRecorder(env.env, get_step_rate(env), seconds, width)
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(args.seed % 2**32)
    try:
        if sample:
            require_select_action(run, agent)
            agent.act = partial(agent.act, sample=True)
        returns = script.evaluate(args, agent, env)
    except (script.RunError, FloatingPointError, gym.error.DependencyNotInstalled) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        env.close()
    print(f"Score: {np.mean(returns):.5g} ± {np.std(returns):.4g} over {len(returns)} episodes")
    if video:
        recorder.save(video)
        print(f"Wrote {video}")


if __name__ == "__main__":
    run_tool(main)
