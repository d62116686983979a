"""What a stored entry must have been made by, to be of use to an engine, and the stores that an engine opens."""

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import torch

from rorqual.cache.names import digest
from rorqual.cache.outer import OuterTiers
from rorqual.cache.paged import Layout
from rorqual.errors import RequestError
from rorqual.kernels.cpu.table import CpuKernels
from rorqual.stores.entries import Origin, Store
from rorqual.weights.identity import Stamp, identify, stamp_shards
from rorqual.weights.numerics import Numerics, choose_device, choose_numerics
from rorqual.weights.source import Source, open_source


def origin_of(
    model: str | os.PathLike[str] | None,
    *,
    device: str | torch.device | None = None,
    numerics: str = "fast",
    deterministic: bool = False,
) -> Origin:
    """That of an `Engine` with these options. It reads the weights, unless it remembers them."""
    with contextlib.closing(open_source(model)) as source:
        source.open()
        chosen = choose_numerics(numerics, source.config, choose_device(device))
        chosen = chosen.deterministic() if deterministic else chosen
        return _origin(source, chosen, Layout(source.config, 0, 0, 0, 0)).result()


def fingerprint(source: Source, numerics: Numerics, *, same_files: bool) -> dict[str, str]:
    """What processes that exchange pages must agree on. Those that read the same files are spared hashing them."""
    source.open()
    if same_files:
        weights = digest(repr((source.config, sorted(stamp_shards(source).values()))).encode()).hex()
    else:
        weights = identify(source).result()
    return {"weights": weights[:16], "numerics": _name(numerics)}


class Stores:
    """Made before the model loads, so that a bad directory or URL is refused at once."""

    def __init__(self, cache_dir: object, cache_url: object, disk_bytes: int | None) -> None:
        self._openers: dict[str, Callable[[Origin], Store]] = {}
        self._usage: Callable[[], dict[str, tuple[int, int]]] = dict
        if cache_dir is not None and not (isinstance(cache_dir, str | os.PathLike) and os.fspath(cache_dir)):
            raise RequestError(f"cache_dir must be the path of a directory, not {cache_dir!r:.80}.")
        if cache_url is not None and not isinstance(cache_url, str):
            raise RequestError(f"cache_url must be a URL such as 'valkey://host:6379', not {type(cache_url).__name__}.")
        if cache_dir is None and disk_bytes is not None:
            raise RequestError("cache_disk is the budget of cache_dir, so give that too.")
        with contextlib.ExitStack() as stack:
            if cache_url is not None:
                from rorqual.stores.shared import SharedServer

                self._openers["shared"] = stack.enter_context(contextlib.closing(SharedServer(cache_url))).store
            if cache_dir is not None:
                from rorqual.stores.directory import CacheDirectory

                directory = CacheDirectory(Path(os.path.expanduser(cache_dir)), disk_bytes)
                self._openers = {"disk": stack.enter_context(contextlib.closing(directory)).store, **self._openers}
                self._usage = lambda: {"disk": (directory.used_bytes, directory.budget_bytes)}
            self.close = stack.pop_all().close

    def tiers(self, source: Source, numerics: Numerics, layout: Layout) -> Callable[[], OuterTiers | None]:
        """Call this before an opened source is loaded, and the result afterwards. The tiers then close the stores."""
        if not self._openers:
            return lambda: None
        stamps = stamp_shards(source)
        return lambda: OuterTiers(_origin(source, numerics, layout, stamps), self._openers, self.close, self._usage)


def _name(numerics: Numerics) -> str:
    """Every stored key depends on it, so it must not follow a change of wording or of a class's name."""
    kernels = "hopper" if numerics.ops.tuned else "cpu" if isinstance(numerics.ops, CpuKernels) else "plain"
    variant = "-quantised" * numerics.quantises_inputs + "-deterministic" * numerics.ops.invariant
    return f"{kernels}-{str(numerics.dtype).removeprefix('torch.')}{variant}"


def _origin(
    source: Source, numerics: Numerics, layout: Layout, stamps: dict[Path, Stamp] | None = None
) -> Future[Origin]:
    origin, rest = Future[Origin](), (_name(numerics), layout.page_tokens, layout.page_bytes, source.name)

    def finish(identity: Future[str]) -> None:
        if (error := identity.exception()) is None:
            origin.set_result(Origin(identity.result(), *rest))
        else:
            origin.set_exception(error)

    identify(source, stamps).add_done_callback(finish)
    return origin
