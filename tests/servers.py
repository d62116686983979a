"""A real Valkey or Redis server for each test that asks, on a unix socket in a private directory."""

import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
import valkey


def find_program() -> str | None:
    installed = str(Path(sys.prefix) / "valkey/bin/valkey-server")  # by `./run test`
    return next(filter(None, map(shutil.which, ("valkey-server", "redis-server", installed))), None)


class ServerProcess:
    """It keeps nothing on disk. `client` is for a test to look at it and to damage it."""

    def __init__(self, program: str, directory: Path) -> None:
        self.program, self.directory, self.socket = program, directory, directory / "socket"
        self.url = f"unix://{self.socket}"
        self.client = valkey.Valkey(unix_socket_path=str(self.socket), socket_timeout=10)

    def start(self, *options: str) -> None:
        command = [self.program, "--port", "0", "--unixsocket", self.socket, "--save", "", "--logfile", "log", *options]
        self.process = subprocess.Popen(command, cwd=self.directory, stdin=subprocess.DEVNULL)
        deadline = time.monotonic() + 20
        while True:
            try:
                self.client.ping()
                return
            except valkey.ConnectionError:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    self.kill()
                    pytest.fail(f"{self.program} did not start: {(self.directory / 'log').read_text()}")
                time.sleep(0.005)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.client.close()

    def stall(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self.process.send_signal(signal.SIGCONT)


@pytest.fixture
def server_process() -> Iterator[ServerProcess]:
    if (program := find_program()) is None:
        pytest.skip("needs valkey-server or redis-server on the PATH, or conda or apt for `./run test` to fetch one")
    with tempfile.TemporaryDirectory() as directory:  # A socket's path must be shorter than pytest's are.
        server = ServerProcess(program, Path(directory))
        server.start()
        try:
            yield server
        finally:
            server.kill()


@pytest.fixture
def shared_url(server_process: ServerProcess) -> str:
    return server_process.url
