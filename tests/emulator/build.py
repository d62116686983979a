"""Builds the emulator's runtime, and each kernel, into shared objects that are cached by the hash of their inputs."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

from rorqual.kernels.cuda import Kernel
from rorqual.kernels.cuda.compile import cache_directory, read_sources

COMPILER = "g++"
DIRECTORY = Path(__file__).parent
FLAGS = ("-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-exceptions", "-fsigned-char", "-w")
# Fibers jump between stacks, which a fortified longjmp and shadow stacks both refuse.
RUNTIME_FLAGS = ("-O3", "-march=native", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-fno-semantic-interposition")
KERNEL_FLAGS = ("-O1", "-fwhole-program", "-ffp-contract=off", "-fsanitize=alignment,bounds", "-nodefaultlibs")
KERNEL_FLAGS += ("-fno-gnu-unique",)  # Or all libraries would have one copy of an inline function's shared memory.


@functools.cache
def runtime() -> ctypes.CDLL:
    files = {path.name: path.read_text() for path in [DIRECTORY / "runtime.cpp", *DIRECTORY.glob("*.h")]}
    processor = _run_compiler("-march=native", "-dM", "-E", "-x", "c++", os.devnull)
    library = ctypes.CDLL(_build(files, (*RUNTIME_FLAGS, "runtime.cpp", "-ldl", "-lrt"), processor), ctypes.RTLD_GLOBAL)
    library.emulator_launch.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_uint32] * 5
    library.emulator_launch.restype = ctypes.c_char_p
    return library


@functools.cache
def kernel_library(kernel: Kernel, hopper: bool) -> ctypes.CDLL:
    """Most kernels have the same text for every target, and are built once for all."""
    runtime()
    source, files = read_sources(kernel.file, kernel.constants)
    files |= {name: (DIRECTORY / name).read_text() for name in ("runtime.h", "builtins.h", "ptx.cuh")}
    if _asks_for_target(source, files):
        source = f"constexpr bool HOPPER = {int(hopper)};\n{source}"
    files["kernel.cpp"] = f'#include "builtins.h"\n{source}\nEMULATOR_EXPORT({kernel.name})\n'
    return ctypes.CDLL(_build(files, (*KERNEL_FLAGS, "kernel.cpp", "-lm", "-lc", "-lgcc"), _compiler_identity()))


def _asks_for_target(text: str, headers: dict[str, str]) -> bool:
    included = re.findall(r'#include "(.+)"', text)
    return "HOPPER" in text or any(_asks_for_target(headers[name], headers) for name in included)


def _build(files: dict[str, str], arguments: tuple[str, ...], identity: str) -> str:
    key = hashlib.sha256(repr((sorted(files.items()), FLAGS, arguments, identity)).encode()).hexdigest()
    library = _cache() / f"{key[:32]}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            for name, text in files.items():
                Path(scratch, name).write_text(text)
            _run_compiler(*FLAGS, *arguments, "-o", "built.so", directory=scratch)
            Path(scratch, "built.so").replace(library)
    return str(library)


@functools.cache
def _cache() -> Path:
    directory = cache_directory() / "emulator"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return Path(tempfile.mkdtemp(prefix="rorqual-emulator-"))
    return directory


@functools.cache
def _compiler_identity() -> str:
    return _run_compiler("--version") + _run_compiler("-dumpmachine")


def _run_compiler(*arguments: str, directory: str | None = None) -> str:
    result = subprocess.run([COMPILER, *arguments], cwd=directory, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{COMPILER} failed:\n{result.stderr[:6000]}")
    return result.stdout
