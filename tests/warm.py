"""Runs a program in a fork of a process that has already imported the libraries, which saves seconds each time."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
multiprocessing.set_forkserver_preload(["torch.utils.tensorboard", "torch._dynamo", "gymnasium", "tyro", "pytest"])
CONTEXT = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")


def run_as_main(argv, directory, environment, outputs, new_session):
    if new_session:
        os.setsid()
    os.chdir(directory)
    os.environ.update(environment)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    sys.argv = argv
    sys.path[:] = [str(Path(argv[0]).resolve().parent), *(entry for entry in sys.path if entry != str(ROOT))]
    runpy.run_path(os.path.abspath(argv[0]), run_name="__main__")


def start_program(*argv, outputs=(), new_session=False):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    process = CONTEXT.Process(
        target=run_as_main, args=([*map(str, argv)], os.getcwd(), environment, outputs, new_session)
    )
    process.start()
    return process


def run_program(*argv, status=0):
    """Returns what the program wrote to stdout and to stderr."""
    with tempfile.TemporaryDirectory() as directory:
        outputs = Path(directory, "out"), Path(directory, "err")
        process = start_program(*argv, outputs=outputs)
        process.join(500)
        process.kill()
        stdout, stderr = (path.read_text("utf-8") for path in outputs)
    assert process.exitcode == status, stdout + stderr
    return stdout, stderr
