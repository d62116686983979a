"""Downloads packages with their ordinary clients and unpacks them, once each. Nothing is installed or run."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

CLIENTS = {"Debian": "apt-get", "npm": "npm", "PyPI": sys.executable, "conda-forge": "micromamba"}


@dataclass(frozen=True)
class Package:
    registry: str
    name: str
    """With its version, where the registry keeps old ones."""

    def __str__(self) -> str:
        return f"{self.registry} {self.name}"

    def unpack(self, downloads: Path) -> Path:
        """The folder with the package's files."""
        folder = downloads.resolve() / "".join(c if c.isalnum() else "-" for c in self.name).strip("-")
        files, partial = folder / "files", folder / "partial"
        if not files.exists():
            if shutil.which(CLIENTS[self.registry]) is None:
                raise SystemExit(f"{self} needs {CLIENTS[self.registry]}, which is not on the PATH. Install it.")
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            self._fetch(folder, partial)
            partial.rename(files)
        return files

    def _fetch(self, folder: Path, target: Path) -> None:
        def run(*command: str | Path) -> None:
            environment = os.environ | {"CONDA_PKGS_DIRS": str(folder / "cache")}
            done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(f"Could not fetch {self}:\n{done.stderr.strip()}")

        if self.registry == "Debian":
            run("apt-get", "download", self.name)
            run("dpkg-deb", "--extract", next(folder.glob("*.deb")), target)
        elif self.registry == "npm":
            run("npm", "pack", self.name)
            shutil.unpack_archive(next(folder.glob("*.tgz")), target, filter="data")
        elif self.registry == "PyPI":
            run(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:", self.name)
            shutil.unpack_archive(next(folder.glob("*.whl")), target, "zip")
        else:
            options = "--yes", "--no-deps", "--download-only", "--channel", "conda-forge"
            run("micromamba", "create", "--prefix", folder / "unused", *options, self.name)
            next((folder / "cache").rglob("info/index.json")).parent.parent.rename(target)
