"""A real PostgreSQL on loopback: a class for anyone, and fixtures for pytest."""

import contextlib
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.support import programs

START_SECONDS = 90


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def unprivileged():
    """Arguments for Popen. PostgreSQL and PgBouncer refuse to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _memory_folder():
    """A file system in memory, if the machine has a roomy one."""
    folder = "/dev/shm"
    return folder if os.path.isdir(folder) and shutil.disk_usage(folder).free > 2**32 else None


def server_directory(parent=None):
    """A temporary directory that an unprivileged server may write to."""
    user = unprivileged()
    # Root's own TMPDIR may be closed to other users.
    parent = parent or ("/tmp" if user else None)
    path = Path(tempfile.mkdtemp(prefix="harness-replay-pg-", dir=parent))
    if user:
        os.chown(path, user["user"], user["group"])
    return path


class PostgresServer:
    """`with PostgresServer(fsync="off") as server:`; the arguments are server settings.

    The superuser "postgres" needs no password; any other role does. With `standby_of`, it begins
    as a copy of that server and follows it.
    """

    def __init__(self, standby_of=None, **settings):
        program = programs.find("postgres")
        if program is None:
            raise RuntimeError(programs.advice("postgres"))
        self.bin = program.resolve().parent
        self.port = free_port()
        self._settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 200,
            **settings,
        }
        self._primary = standby_of
        self._directory = None
        self._process = None
        self._numbers = itertools.count(1)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exc_info):
        self.stop()

    def url(self, database="postgres"):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def sql(self, script, url=None):
        """Run a script with psql, and give what it printed."""
        command = [self.bin / "psql", "-XAtq", "-v", "ON_ERROR_STOP=1", url or self.url()]
        done = subprocess.run(command, input=script, capture_output=True, encoding="utf-8")
        if done.returncode:
            raise RuntimeError(done.stderr)
        return done.stdout.strip()

    def create_database(self):
        """The URL of a new, empty database."""
        name = f"db{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name}")
        return self.url(name)

    def drop_database(self, url):
        self.sql(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def start(self):
        """Start, the first time with a new cluster, and wait until it takes connections."""
        if self._directory is None:
            needs_disk = self._settings.get("fsync") != "off"
            self._directory = server_directory(None if needs_disk else _memory_folder())
            if self._primary is None:
                self._create_cluster()
            else:
                self._copy_primary()
        log = self._directory / "log"
        options = [f"--{name}={value}" for name, value in self._settings.items()]
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [self.bin / "postgres", "-D", "data", *options],
                cwd=self._directory,
                env={**os.environ, "LC_ALL": "C"},
                stdout=output,
                stderr=output,
                **unprivileged(),
            )
        deadline = time.monotonic() + START_SECONDS
        while subprocess.run([self.bin / "pg_isready", "-q", "-d", self.url()]).returncode:
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"PostgreSQL did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.03)

    def kill(self):
        """SIGKILL the server and all its processes. `start` then recovers from the crash."""
        self._process.send_signal(signal.SIGSTOP)  # So that it starts no more of them.
        children = psutil.Process(self._process.pid).children()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        self._process.kill()
        self._process.wait()
        # A new server refuses to start while one of them has the shared memory attached.
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                while child.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.01)

    def restart(self):
        """Crash, and start again on the same port."""
        self.kill()
        self.start()

    def promote(self):
        """Make a standby the primary, and wait until it takes writes."""
        assert self.sql("SELECT pg_promote()") == "t"

    def stop(self):
        """Stop for good, and remove the data."""
        if self._process is not None and self._process.poll() is None:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
        if self._directory is not None:
            shutil.rmtree(self._directory)
        self._process = self._directory = None

    def _create_cluster(self):
        options = ["--username=postgres", "--encoding=UTF8", "--locale=C", "--auth=trust"]
        self._run("initdb", "--no-sync", *options, "data")
        (self._directory / "data" / "pg_hba.conf").write_text(
            "host all,replication postgres 127.0.0.1/32 trust\n"
            "host all all 127.0.0.1/32 scram-sha-256\n"
        )

    def _copy_primary(self):
        options = ["--no-sync", "--write-recovery-conf", "--checkpoint=fast", "--no-manifest"]
        self._run("pg_basebackup", *options, "--pgdata=data", f"--dbname={self._primary.url()}")

    def _run(self, program, *words):
        done = subprocess.run(
            [self.bin / program, *words],
            cwd=self._directory,
            capture_output=True,
            text=True,
            **unprivileged(),
        )
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stderr}")


@pytest.fixture(scope="session")
def postgres_server():
    """Shared by all tests, so never kill it. Tests kill processes, not machines: no fsync."""
    programs.require("postgres")
    with PostgresServer(fsync="off", full_page_writes="off") as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    """The URL of a new, empty database."""
    url = postgres_server.create_database()
    yield url
    postgres_server.drop_database(url)
