"""Converts run directories to the current checkpoint format and script.

python tools/upgrade.py RUN...

It runs no code from a directory, and makes no environment. The run's original script is kept as NAME.py.old.
"""

import hashlib
import json
import os
import sys
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

if not __package__:  # run as a file
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    __package__ = "tools"

from . import format1, format2
from .runs import CHECKPOINT_FORMAT, ROOT_DIRECTORY, FolderError, import_script, run_tool

RELEASED_DIGESTS = {  # of each script, in each release
    "a2c.py": ["74cfff4c5c524e28", "ca02cc68fda7dafb"],
    "a3c.py": ["cc862bb8733207c2", "6815011b391051cc"],
    "d3qn.py": ["e344d51d025edd7b", "e202682baf3c7b8a"],
    "ddpg.py": ["ee53cea4228a1823", "d85f2e1d0074cecd"],
    "double_dqn.py": ["918d2cc4d12ddca7", "ae6c00d9041da74d"],
    "dqn.py": ["457fee6c82b6e1c3", "3987fb1c41cacd05"],
    "dueling_dqn.py": ["204b312200f6940e", "131ba1b41c407125"],
    "fast_sac.py": ["fdb5ce7dd1ccd6c6"],
    "masked_ppo.py": ["f9909cb531141ca3"],
    "noisy_dqn.py": ["c5a4c9d837006ccc", "61da3e62019b58c0"],
    "per_dqn.py": ["0a2de3a3c516c0c4", "008d0fae8c6bddc2"],
    "ppo.py": ["d11be48e71007998", "0f589ab9709aca36"],
    "pqn.py": ["ccec98fe3085268a"],
    "q_learning.py": ["fcb372f88dfe60ee", "5c78c9415d540cee"],
    "rainbow.py": ["310c06a01d55ebdb", "4b7af6359c0e18f2"],
    "recurrent_ppo.py": ["49c6abe4efa3cf59"],
    "reinforce.py": ["de4f6e8d9c6b6bae", "2b3fcc891686f7e7"],
    "sac.py": ["ee58ac37b7e9d956", "ffbd49890e665907"],
    "sac_discrete.py": ["a3312e753c15d335", "558a5f5d1d4463b1"],
    "td3.py": ["5d93ed350aee61de", "404832deb8b0c2ca"],
    "td7.py": ["d8ec50f7fd0103ae"],
}


def compute_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FolderError(f"it has no {path.name}")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load verifies no checksum
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, "cpu", weights_only=True)
        return checkpoint | {"format": int(checkpoint["format"]), "script": Path(checkpoint["script"]).name}
    except Exception as error:
        raise FolderError(f"its {path.name} is corrupt, or not plainrl's") from error


def identify_script(saved_script: Path, backup: Path) -> str:
    """The name of the released script that wrote the run. After an interrupted upgrade, that is the backup."""
    if not saved_script.is_file():
        raise FolderError(f"its script, {saved_script.name}, is missing")
    current_digests = map(compute_digest, ROOT_DIRECTORY.glob("*.py"))
    is_installed = backup.is_file() and compute_digest(saved_script) in current_digests
    digest = compute_digest(backup if is_installed else saved_script)
    for name, digests in RELEASED_DIGESTS.items():
        if digest in digests:
            return name
    raise FolderError(f"its {saved_script.name} is not a released script; the run still plays and resumes with it")


def replace_files(files: dict[Path, Any]) -> None:
    """Writes every file under a temporary name, and only then renames them, in order."""
    temporary_paths = {path: path.with_name(f"{path.name}.partial") for path in files}
    try:
        for path, value in files.items():
            with temporary_paths[path].open("wb") as file:
                if isinstance(value, bytes):
                    file.write(value)
                else:
                    torch.save(value, file)
                file.flush()
                os.fsync(file.fileno())
        for path in files:
            temporary_paths[path].replace(path)
    except RuntimeError as error:  # torch.save wraps the OSError
        raise OSError(error.__context__ or error) from error
    finally:
        for temporary_path in temporary_paths.values():
            temporary_path.unlink(missing_ok=True)


def upgrade_run(directory: Path) -> str:
    """Returns what was done. The checkpoint is replaced last, so an interrupted upgrade can be repeated."""
    checkpoint = read_checkpoint(directory / "checkpoint.pt")
    if checkpoint["format"] > CHECKPOINT_FORMAT:
        raise FolderError(f"it has the newer format {checkpoint['format']}; update plainrl")
    if checkpoint["format"] == CHECKPOINT_FORMAT:
        return f"already has format {CHECKPOINT_FORMAT}"
    saved_script = directory / checkpoint["script"]
    backup = saved_script.with_name(f"{saved_script.name}.old")
    script_name = identify_script(saved_script, backup)
    if checkpoint["format"] == 1:
        default_args = asdict(import_script(ROOT_DIRECTORY / script_name).Args())
        checkpoint = format1.convert_checkpoint(checkpoint, default_args)
    checkpoint = format2.convert_checkpoint(checkpoint, script_name)

    files: dict[Path, Any] = {} if backup.is_file() else {backup: saved_script.read_bytes()}
    files[saved_script] = (ROOT_DIRECTORY / script_name).read_bytes()
    files[directory / "args.json"] = json.dumps(checkpoint["args"], indent=2).encode()
    if (directory / "best.pt").is_file() and (best := read_checkpoint(directory / "best.pt"))["format"] == 2:
        files[directory / "best.pt"] = format2.convert_checkpoint(best, script_name)
    replace_files(files | {directory / "checkpoint.pt": checkpoint})
    return f"upgraded to format {CHECKPOINT_FORMAT}"


def upgrade_run_with_lock(directory: Path) -> str:
    if not (directory / "checkpoint.pt").is_file():
        raise FolderError("it has no checkpoint.pt")
    try:
        with FileLock(directory / "run.lock", timeout=0):
            return upgrade_run(directory)
    except Timeout:
        raise FolderError("another process is using it") from None
    except OSError as error:
        raise FolderError(f"it cannot be written ({error})") from error


def main(runs: tuple[Path, ...], /) -> None:
    """Converts run directories that an earlier release wrote. One that cannot be converted is left unchanged.

    Args:
        runs: run directories.
    """
    if not runs:
        sys.exit("error: expected at least one run directory")
    failure_count = 0
    for directory in runs:
        try:
            print(f"{directory}: {upgrade_run_with_lock(directory.expanduser())}", flush=True)
        except FolderError as error:
            print(f"{directory}: not upgraded, because {error}", flush=True)
            failure_count += 1
    if failure_count:
        sys.exit(f"error: {failure_count} of {len(runs)} directories were not upgraded")


if __name__ == "__main__":
    run_tool(main)
