"""Temporary PostgreSQL and PgBouncer servers for the tests and benchmarks. They also work under root."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path


def find_binaries():
    """Return the directory of `pg_ctl`, or None. Debian installs it outside the PATH."""
    path_executable = shutil.which("pg_ctl")
    debian_paths = sorted(
        Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), key=lambda path: float(path.parts[-3])
    )
    candidates = [*reversed(debian_paths), *([Path(path_executable).resolve()] if path_executable else [])]
    return next((path.parent for path in candidates if (path.parent / "initdb").exists()), None)


def find_memory_directory():
    """Return Linux's tmpfs directory, or None if it is absent or small, as in a default container."""
    return "/dev/shm" if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 2**31 else None


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class PostgresServer:
    host = "127.0.0.1"
    user = "postgres"

    def __init__(self, *, durable=False):
        self.binaries = find_binaries()
        self.port = find_free_port()
        self.durable = durable

    def __enter__(self):
        parent_directory = None if self.durable else find_memory_directory()
        self.directory = Path(tempfile.mkdtemp(prefix="threadstore-pg-", dir=parent_directory))
        # PostgreSQL refuses to run as root.
        self.system_user = "nobody" if os.name == "posix" and os.geteuid() == 0 else None
        if self.system_user:
            shutil.chown(self.directory, self.system_user)
        self._run_program("initdb", "-U", self.user, "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop("immediate")
        shutil.rmtree(self.directory)

    def start(self):
        options = f"-h {self.host} -p {self.port} -k ''"
        if not self.durable:
            # DROP DATABASE scans every shared buffer.
            options += " -c fsync=off -c shared_buffers=32MB"
        self._run_program("pg_ctl", "start", "-w", "-l", self.directory / "log", "-o", options)

    def stop(self, mode="fast"):
        self._run_program("pg_ctl", "stop", "-w", "-m", mode)

    def url(self, database="postgres"):
        return f"postgresql://{self.user}@{self.host}:{self.port}/{database}"

    def _run_program(self, program, *arguments):
        command = [self.binaries / program, "-D", self.directory / "data", *arguments]
        result = subprocess.run(
            command, user=self.system_user, cwd=self.directory, capture_output=True, text=True
        )
        if result.returncode:
            raise RuntimeError(f"{program} failed: {result.stdout}{result.stderr}")


def find_pgbouncer():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


@contextmanager
def run_pgbouncer(server):
    """Yield the port of a PgBouncer in transaction mode, which resets the session after each transaction."""
    port = find_free_port()
    config_path = server.directory / f"pgbouncer-{port}.ini"
    config_path.write_text(
        f"[databases]\n* = host={server.host} port={server.port} user={server.user}\n"
        f"[pgbouncer]\nlisten_addr = {server.host}\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
        "server_round_robin = 1\nserver_reset_query_always = 1\n"
    )
    with subprocess.Popen([find_pgbouncer(), "-q", config_path], user=server.system_user) as process:
        try:
            while not _is_listening(server.host, port):
                if process.poll() is not None:
                    raise RuntimeError(f"pgbouncer exited with status {process.returncode}.")
                time.sleep(0.02)
            yield port
        finally:
            process.kill()


def _is_listening(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0
