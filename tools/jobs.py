"""Runs jobs locally or on Slurm. A job is one script with its flags and its run directory."""

import argparse
import hashlib
import importlib.util
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from .flags import parse_assignments

LOCK_TIMEOUT_SECONDS = 60.0


@dataclass
class Job:
    script: Path
    flags: list[str]
    run_directory: Path
    snapshot: Path = Path()  # the copy of the script that is executed
    module_digests: dict[str, str] = field(default_factory=dict)  # hash_modules() when the sweep started
    process: subprocess.Popen | None = None
    is_canceled: bool = False

    @property
    def log_path(self) -> Path:
        return self.run_directory.with_suffix(".log")

    @property
    def digests_path(self) -> Path:
        return self.run_directory.with_suffix(".modules.json")

    @property
    def python_path_entries(self) -> list[str]:
        """The script's directory comes first, so that its snapshot can import the modules in it."""
        return [str(self.script.parent), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]

    @property
    def has_checkpoint(self) -> bool:
        return (self.run_directory / "checkpoint.pt").is_file()

    @property
    def is_finished(self) -> bool:
        return (self.run_directory / "result.json").is_file()

    def read_mean_return(self) -> float:
        return statistics.mean(json.loads((self.run_directory / "result.json").read_text())["eval_returns"])

    def format_result(self) -> str:
        if self.is_finished:
            return f"{self.read_mean_return():10.5g}  {self.run_directory}"
        lines = self.log_path.read_text("utf-8", "replace").splitlines() if self.log_path.is_file() else []
        return ("\n" + " " * 12).join([f"{'FAILED':>10}  {self.log_path}", *lines[-8:]])

    def hash_modules(self) -> dict[str, str]:
        """Returns the SHA-256 of each source file of the modules that --env-id and --wrappers name."""
        search_paths = [*self.python_path_entries, os.getcwd()]
        return {
            name: hashlib.sha256(path.read_bytes()).hexdigest()
            for module_name in parse_module_names(self.flags)
            for name, path in find_module_files(module_name, search_paths).items()
        }

    def run(self, threads: int, **popen_options: Any) -> int:
        """Starts or resumes the run, and returns its exit status."""
        self.run_directory.parent.mkdir(parents=True, exist_ok=True)
        try:
            with self.acquire_lock(self.run_directory.with_suffix(".lock")):  # another sweep may have the same job
                # The script holds run.lock, and outlives a sweep that receives SIGKILL.
                if (script_lock := self.run_directory / "run.lock").exists():
                    with self.acquire_lock(script_lock):
                        pass
                return 0 if self.is_finished or self.is_canceled else self.run_script(threads, popen_options)
        except Timeout as error:
            if self.is_canceled:
                return 0
            return self.log_error(
                f"timed out after {LOCK_TIMEOUT_SECONDS:g} s waiting for the lock {error.lock_file}. "
                "Wait for the process that holds it, or delete the file if that process is dead, and run again"
            )

    def acquire_lock(self, path: Path) -> Any:
        return FileLock(path).acquire(LOCK_TIMEOUT_SECONDS, cancel_check=lambda: self.is_canceled)

    def run_script(self, threads: int, popen_options: dict[str, Any]) -> int:
        if changed := find_changed_files(self.module_digests, self.hash_modules()):
            return self.log_error(f"{changed[0]} has changed since the sweep started")
        flags = ["--resume", str(self.run_directory)]
        if not self.has_checkpoint:
            shutil.rmtree(self.run_directory, ignore_errors=True)
            flags = [*self.flags, "--run-dir", str(self.run_directory)]
        write_atomically(self.digests_path, json.dumps(self.module_digests).encode())
        variables = {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(self.python_path_entries)}
        command = [sys.executable, str(self.snapshot), *flags]
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, env=os.environ | variables, **popen_options
            )
            return self.process.wait()

    def log_error(self, message: str) -> int:
        """Also prints `message`, because the lock's holder may append to the log before its tail is shown."""
        with self.log_path.open("a", encoding="utf-8") as log:
            for file in (log, sys.stderr):
                print(f"error: {message}", file=file)
        return 1

    def stop(self, graceful: bool = True) -> None:
        self.is_canceled = True
        # The script saves on SIGTERM. On Windows terminate() kills it, and it receives Ctrl-C from the console anyway.
        if self.process and not (graceful and sys.platform == "win32"):
            self.process.terminate()

    def __call__(self) -> None:
        """The entry point of a Slurm task."""
        # Slurm sends SIGUSR2 before a timeout or preemption. By default it would kill the script before it saves.
        ignore_sigusr2 = lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        status = self.run(int(os.environ.get("SLURM_CPUS_PER_TASK", 1)), preexec_fn=ignore_sigusr2)
        if status in (128 + signal.SIGTERM, -signal.SIGTERM):
            time.sleep(600)  # preempted: a task that exited now would count as complete and not be requeued

    def checkpoint(self) -> Any:
        """submitit calls this in its SIGUSR2 handler, and requeues the return value."""
        from submitit.helpers import DelayedSubmission

        self.stop()
        if self.process:
            with suppress(ChildProcessError):  # it has already exited if Slurm sent SIGTERM first
                os.waitpid(self.process.pid, 0)  # the handler interrupted Popen.wait(), which is not reentrant
        return DelayedSubmission(replace(self, process=None, is_canceled=False))


def parse_module_names(flags: list[str]) -> list[str]:
    """Returns the modules in `--env-id module:Id` and in the keys of --wrappers, `module:Class` or `module.Class`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--env-id", "--env_id", nargs="?")
    parser.add_argument("--wrappers", nargs="?")
    args, _ = parser.parse_known_args(flags)
    names = [args.env_id] if ":" in (args.env_id or "") else []
    with suppress(ValueError, TypeError):  # absent or malformed; the script reports the latter
        names += [name for name in json.loads(args.wrappers) if ":" in name or "." in name]
    return [name.split(":")[0] for name in names]


def find_module_files(dotted_name: str, search_paths: list[str]) -> dict[str, Path]:
    """Locates a module's file, or all files of a package, without importing it. Keys are relative paths."""
    parts = dotted_name.split(".")
    spec = PathFinder.find_spec(parts[0], search_paths)
    with suppress(ValueError):  # an empty name
        spec = spec if spec and spec.origin else importlib.util.find_spec(parts[0]) or spec
    depth = 0
    for part in parts[1:]:
        if not spec or not (child := PathFinder.find_spec(part, list(spec.submodule_search_locations or []))):
            break  # `part` is a class, or the module does not exist and the script reports it
        spec = child
        depth += 1
    if not spec or not spec.origin or not spec.has_location:
        return {}
    location = Path(spec.origin)
    paths = [location]
    if spec.submodule_search_locations:
        location = location.parent
        paths = [path for path in location.rglob("*.py") if path.with_name("__init__.py").is_file()]
    return {Path(*parts[:depth], path.relative_to(location.parent)).as_posix(): path for path in paths}


def find_changed_files(old_digests: dict[str, str], new_digests: dict[str, str]) -> list[str]:
    return [name for name, digest in old_digests.items() if new_digests.get(name) != digest]


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{os.getpid()}")
    temporary_path.write_bytes(content)
    temporary_path.replace(path)


class Runner(ExitStack):
    """Submits jobs and tracks their completion."""

    max_concurrent_jobs: int  # 0 is no limit

    def __init__(self, output_directory: Path) -> None:
        super().__init__()
        self.output_directory = output_directory
        self.source_by_path: dict[Path, bytes] = {}  # each script's source when it was first read
        self.digests_by_modules: dict[tuple[Any, ...], dict[str, str]] = {}  # likewise for hash_modules()
        self.task_by_directory: dict[Path, Any] = {}
        self.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))

    def submit_jobs(self, jobs: list[Job]) -> list[Any]:
        raise NotImplementedError

    def cancel_job(self, job: Job) -> None:
        raise NotImplementedError

    def snapshot_sources(self, jobs: list[Job]) -> None:
        """Copies each job's script and hashes its modules. Exits if an existing run was made from other source."""
        for job in jobs:
            source = self.source_by_path.setdefault(job.script, job.script.read_bytes())
            key = (job.script, *parse_module_names(job.flags))
            if key not in self.digests_by_modules:
                self.digests_by_modules[key] = job.hash_modules()
            job.module_digests = self.digests_by_modules[key]
            if job.has_checkpoint:
                changed = [job.script.name] if (job.run_directory / job.script.name).read_bytes() != source else []
                if job.digests_path.is_file():  # earlier releases did not write it
                    changed += find_changed_files(json.loads(job.digests_path.read_text()), job.module_digests)
                if changed:
                    sys.exit(f"error: {changed[0]} has changed since {job.run_directory} ran; choose another --out")
            digest = hashlib.sha256(source).hexdigest()[:12]
            job.snapshot = self.output_directory.resolve() / "scripts" / digest / job.script.name
            if not job.snapshot.is_file():
                write_atomically(job.snapshot, source)

    def start_jobs(self, jobs: list[Job]) -> None:
        self.snapshot_sources(jobs)
        # A search may sample the parameters of a job that is still running.
        if pending := [job for job in jobs if self.has_exited(job) and not job.is_finished]:
            directories = [job.run_directory for job in pending]
            self.task_by_directory |= zip(directories, self.submit_jobs(pending), strict=True)

    def has_exited(self, job: Job) -> bool:
        task = self.task_by_directory.get(job.run_directory)
        return task is None or task.done()

    def wait_for_jobs(self, jobs: list[Job]) -> None:
        for exited_count in tqdm(range(1, len(jobs) + 1), unit="run", disable=None):
            while sum(map(self.has_exited, jobs)) < exited_count:
                time.sleep(0.2)


class LocalRunner(Runner):
    def __init__(self, output_directory: Path, max_concurrent_jobs: int) -> None:
        super().__init__(output_directory)
        self.max_concurrent_jobs = max_concurrent_jobs or os.process_cpu_count() or 1
        self.pool = self.enter_context(ThreadPoolExecutor(self.max_concurrent_jobs))  # on exit, waits for runs to save
        self.jobs: list[Job] = []
        self.callback(self.stop_jobs)

    def submit_jobs(self, jobs: list[Job]) -> list[Any]:
        self.jobs += jobs
        return [self.pool.submit(job.run, threads=1) for job in jobs]

    def has_exited(self, job: Job) -> bool:
        if (has_exited := super().has_exited(job)) and job.run_directory in self.task_by_directory:
            self.task_by_directory[job.run_directory].result()  # re-raises an exception from Job.run
        return has_exited

    def cancel_job(self, job: Job) -> None:
        job.stop(graceful=False)

    def stop_jobs(self) -> None:
        for job in reversed(self.jobs):  # queued jobs first, or they would start as the running ones exit
            job.stop()


class SlurmRunner(Runner):
    def __init__(self, output_directory: Path, max_concurrent_jobs: int, assignments: tuple[str, ...]) -> None:
        if not shutil.which("sbatch"):
            sys.exit("error: sbatch is not on PATH; run this on a Slurm login node, or omit --slurm")
        try:
            import cloudpickle
            import submitit
        except ImportError:
            sys.exit("error: --slurm requires submitit; run: pip install submitit")
        options = {name.replace("_", "-"): value for name, value in parse_assignments(assignments)}
        if not (minutes := options.pop("time", "1440")).isdecimal():
            sys.exit(f"error: --slurm time must be an integer number of minutes, got {minutes}")
        super().__init__(output_directory)
        cloudpickle.register_pickle_by_value(sys.modules[__name__])  # a node may be unable to import this module
        self.max_concurrent_jobs = max_concurrent_jobs
        self.executor = submitit.SlurmExecutor(output_directory / "slurm", max_num_timeout=1000)
        self.executor.update_parameters(time=int(minutes), additional_parameters=options)

    def submit_jobs(self, jobs: list[Job]) -> list[Any]:
        from submitit.core.utils import FailedJobError

        self.executor.update_parameters(array_parallelism=self.max_concurrent_jobs or len(jobs))
        try:
            tasks = self.executor.submit_array(jobs)
        except FailedJobError as error:
            sys.exit(f"error: Slurm rejected the jobs; check the --slurm options. {error}")
        tqdm.write(f"Submitted Slurm job {tasks[0].job_id.split('_')[0]}. It keeps running if you stop this command.")
        return tasks

    def cancel_job(self, job: Job) -> None:
        if not self.has_exited(job):
            self.task_by_directory[job.run_directory].cancel(check=False)


def make_runner(output_directory: Path, max_concurrent_jobs: int, slurm_options: tuple[str, ...] | None) -> Runner:
    if max_concurrent_jobs < 0:
        sys.exit(f"error: --jobs must be non-negative, got {max_concurrent_jobs}")
    if slurm_options is None:
        return LocalRunner(output_directory, max_concurrent_jobs)
    return SlurmRunner(output_directory, max_concurrent_jobs, slurm_options)
