"""Starts ranks, or joins those that torchrun started, and gives each its device and its ways to the others.

    with start(4, work, {"steps": 10}) as ranks:  # This process is rank 0. Three new ones call work(ranks, steps=10).
        work(ranks, steps=10)

    with join() as ranks:  # Every process that torchrun started.
        work(ranks, steps=10)

If any rank fails or dies, rank 0's block ends with the cause and the other processes exit. They also exit if rank 0's
process does, however it ends. On one machine everything listens on loopback only.
"""

import contextlib
import importlib
import itertools
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn, Self

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from torch.distributed.rendezvous import rendezvous

from rorqual.errors import RequestError
from rorqual.parallel.links import LOOPBACK, Link, Peer, accept_peers, dial_peer, frame
from rorqual.parallel.watch import BEAT_SECONDS, RankError, Watch
from rorqual.version import __version__
from rorqual.weights.numerics import choose_device

log = logging.getLogger(__name__)

PROTOCOL = 1
"""The version of every message between ranks."""
MOST_RANKS = 256
TIMEOUT = timedelta(minutes=10)
"""For ranks to arrive, and for a collective whose ranks are all alive. Waiting for a message has no limit."""
LEAVING_SECONDS = 30
_joins = itertools.count()


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int
    """Among the ranks of its machine."""
    local_size: int


class Ranks:
    """This process's part in a set of ranks. Close it, best with `with`."""

    def __init__(self, place: Place, device: torch.device, store: Store, peers: Mapping[int, Peer]) -> None:
        """`peers` has all the others on rank 0, and rank 0 on the others."""
        self.rank, self.size, self.local_rank, self.local_size = place
        self.device, self.store, self._peers = device, store, peers
        self.backend = "gloo"
        """Or "nccl", if each rank has a GPU of its own."""
        self.sharing = self.local_size
        """How many ranks use this one's device."""
        self.on_fault: list[Callable[[], object]] = []
        """Called on another thread of rank 0 once `fault` is set. None of them may wait for the ranks to close."""
        self.at_close = contextlib.ExitStack()
        self._closed = False
        self._watch = Watch(self.rank, {rank: peer.lifeline for rank, peer in peers.items()}, self._give_up)

    @property
    def fault(self) -> Exception | None:
        """Why the ranks can't go on, once another has failed."""
        return self._watch.fault

    def check(self) -> None:
        if self.fault is not None:
            raise self.fault

    def cause(self, error: BaseException) -> BaseException:
        """What lies behind an error on this rank. A collective may break just before the watch learns why."""
        if isinstance(error, RuntimeError | OSError) and not isinstance(error, torch.OutOfMemoryError):
            self._watch.wait(1)
        elif type(error) is type(self.fault) or not isinstance(error, Exception):  # Perhaps all ranks have met it.
            return error
        return self.fault or error

    def tell(self, message: Any) -> None:
        """Send JSON from rank 0 to all the others, or from another to rank 0, without waiting for it to be read."""
        framed, self._watch.waited = frame(message), 0
        try:
            for peer in self._peers.values():
                peer.mail.send(framed)
        except OSError as error:
            raise self._lost(error) from None

    def hear(self, rank: int = 0) -> Any:
        """The next message that was told. It waits for as long as all ranks live."""
        mail = self._peers[rank].mail
        while self.device.type == "cuda" and not mail.has_news(BEAT_SECONDS):
            torch.cuda.current_stream(self.device).query()  # The others may be waiting for a kernel that has failed.
        try:
            return mail.receive()
        except OSError as error:
            raise self._lost(error) from None

    def time_limit(self) -> contextlib.AbstractContextManager[None]:
        """Around work that may replay CUDA graphs. NCCL's own limit does not cover the collectives in them.

        Each message that is told starts the time anew.
        """
        return self._watch.limiting(TIMEOUT.total_seconds()) if self.backend == "nccl" else contextlib.nullcontext()

    def keep_checking(self, probe: Callable[[], Exception | None]) -> None:
        """Call `probe` at each beat, on another thread. An error that it returns on any rank is the fault of all."""
        self._watch.probe = probe

    def exchange(self, value: Any = None) -> list[Any]:
        """Every rank's value, as JSON carries it. As a barrier it has no time limit, so it suits loading and saving."""
        if self.rank:
            self.tell(value)
            return self.hear()
        self.tell(values := [value, *(self.hear(rank) for rank in range(1, self.size))])
        return values

    @contextlib.contextmanager
    def environment(self, **settings: str) -> Iterator[None]:
        """For making a group. Gloo and NCCL take these settings in no other way."""
        if self.local_size == self.size:
            interface = "lo" if sys.platform == "linux" else "lo0"
            settings |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
        before = {name: os.environ.get(name) for name in settings}
        os.environ.update(settings)
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value

    def break_off(self) -> None:
        """Wake whatever waits for another rank, which then fails."""
        for peer in self._peers.values():
            peer.mail.cut()
        for callback in self.on_fault:
            try:
                callback()
            except Exception:
                log.exception("The ranks could not be stopped cleanly.")

    def close(self, error: BaseException | None = None) -> None:
        """With an error, the other ranks are stopped at once. Without, rank 0 waits a little for them to finish."""
        if self._closed:
            return
        self._closed = True
        with self.at_close:
            self._watch.leave(error, LEAVING_SECONDS)
            if error is not None and self.fault is None:
                self.break_off()
        for link in itertools.chain(*self._peers.values()):
            link.cut()
            link.close()
        del self.store

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        cause = self.fault if error is None else self.cause(error)
        self.close(cause)
        if cause is not None and cause is not error:
            raise cause from None

    def _greet(self) -> Self:
        """Check that all run the same program, and choose the backend."""
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            on_gpu = self.device.type == "cuda"
            card = str(torch.cuda.get_device_properties(self.device).uuid) if on_gpu else None
            programs, cards = zip(*self.exchange([f"{__version__} (protocol {PROTOCOL})", card]), strict=True)
            if len(set(programs)) > 1:
                raise RankError(f"The ranks run different versions of rorqual: {', '.join(sorted(set(programs)))}.")
            if on_gpu:
                self.sharing = cards.count(card)
                if None not in cards and len(set(cards)) == self.size and dist.is_nccl_available():
                    self.backend = "nccl"
            on_failure.pop_all()
        return self

    def _lost(self, error: OSError) -> BaseException:
        cause = self.cause(error)
        return RankError("The connection between the ranks has closed.") if cause is error else cause

    def _give_up(self, fault: Exception) -> None:
        if self.rank:
            self._exit()
        self.break_off()

    def _exit(self) -> None:
        """The other threads may be inside a collective, where no exception can reach them."""
        if torchrun_place() is not None:
            log.error("Rank %d stops, because rank 0 has.", self.rank)
        os._exit(1)


def torchrun_place() -> Place | None:
    """This process's place, if torchrun started it as one of several."""
    if not dist.is_available() or not dist.is_torchelastic_launched():
        return None
    place = Place(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))
    return place if place.size > 1 else None


def names_one_device(device: str | torch.device | None) -> bool:
    """Whether it is the CPU or a particular card, and not just any GPU."""
    if choose_device(device).type == "cpu":
        return True
    return device is not None and device != "auto" and torch.device(device).index is not None


def rank_device(device: str | torch.device | None, place: Place) -> torch.device:
    """Each rank of a machine takes its own GPU, unless one card is named for all of them."""
    chosen = choose_device(device)
    if names_one_device(device):
        return chosen
    if (found := torch.cuda.device_count()) < place.local_size:
        raise RequestError(
            f"{place.local_size} ranks need a GPU each, but PyTorch sees {found}. Use fewer ranks. "
            "To test with ranks that share one card, name it: device 'cuda:0'."
        )
    return torch.device("cuda", place.local_rank)


def start(
    size: int, function: Callable[..., object], arguments: Mapping[str, Any], device: str | torch.device | None = None
) -> Ranks:
    """Become rank 0 of `size` on this machine. Each of the others calls `function(ranks, **arguments)`, and ends.

    They are new interpreters that import the function by its name, and never the caller's script. Until the ranks
    close, each has an equal share of PyTorch's threads.
    """
    assert 1 < size <= MOST_RANKS and function.__module__ != "__main__"
    places, threads = [Place(rank, size, rank, size) for rank in range(size)], torch.get_num_threads()
    devices, share = [rank_device(device, place) for place in places], max(1, threads // size)
    with contextlib.ExitStack() as stack:
        listener = socket.create_server((LOOPBACK, 0))  # Left to itself, the store would listen on every interface.
        port = listener.getsockname()[1]
        store = TCPStore(LOOPBACK, port, None, True, TIMEOUT, False, master_listen_fd=listener.detach())
        job = {"port": port, "function": [function.__module__, function.__name__], "arguments": arguments}
        children = {rank: _spawn(stack, share) for rank in range(1, size)}
        peers = {rank: peer for rank, (_, peer) in children.items()}
        for rank, peer in peers.items():
            peer.mail.send(frame(job | {"place": places[rank], "device": str(devices[rank]), "threads": share}))
        stack.callback(torch.set_num_threads, threads)
        torch.set_num_threads(share)
        ranks = Ranks(places[0], devices[0], store, peers)
        ranks.on_fault += [child.kill for child, _ in children.values()]  # A frozen one would not leave by itself.
        ranks.at_close.enter_context(stack.pop_all())
    return ranks._greet()


def join(device: str | torch.device | None = None) -> Ranks:
    """Meet the other processes that torchrun started. Each of them must call this."""
    place, seconds = torchrun_place(), TIMEOUT.total_seconds()
    assert place is not None
    chosen, one_machine = rank_device(device, place), place.local_size == place.size
    try:
        store, _, _ = next(rendezvous("env://", timeout=TIMEOUT))
        store = PrefixStore(f"rorqual/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_joins)}", store)
        if place.rank:
            peers = {0: dial_peer(store, place.rank, LOOPBACK if one_machine else os.environ["MASTER_ADDR"], seconds)}
        else:
            peers = accept_peers(store, place.size, seconds, one_machine=one_machine)
    except (OSError, dist.DistError) as error:
        raise RankError(
            f"Rank {place.rank} could not meet the others ({error}). Check that all {place.size} have started, and "
            f"that every machine can reach any port of {os.environ.get('MASTER_ADDR')}."
        ) from None
    return Ranks(place, chosen, store, peers)._greet()


def _spawn(stack: contextlib.ExitStack, threads: int) -> tuple[subprocess.Popen[bytes], Peer]:
    """The child has a session of its own, so that Ctrl-C reaches rank 0 alone. It finds modules where we do."""
    ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
    numbers = [each.fileno() for each in theirs]
    environment = {name: value for name, value in os.environ.items() if name != "TORCHELASTIC_RUN_ID"}
    environment |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OMP_NUM_THREADS": str(threads)}
    with theirs[0], theirs[1]:
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as ranks; ranks._child({numbers})"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=environment,
            pass_fds=numbers,
            start_new_session=True,
        )
    stack.callback(child.wait)
    stack.callback(child.kill)
    return child, Peer(*map(Link, ours))


def _child(numbers: Sequence[int]) -> NoReturn:
    """Rank 0 shows any error, so this process ends quietly."""
    try:
        for number in numbers:
            os.set_inheritable(number, False)
        peer = Peer(*(Link(socket.socket(fileno=number)) for number in numbers))
        job = peer.mail.receive()
        torch.set_num_threads(job["threads"])
        store = TCPStore(LOOPBACK, job["port"], None, False, timedelta(seconds=LEAVING_SECONDS))
        store.set_timeout(TIMEOUT)
        with Ranks(Place(*job["place"]), torch.device(job["device"]), store, {0: peer})._greet() as ranks:
            module, name = job["function"]
            getattr(importlib.import_module(module), name)(ranks, **job["arguments"])
        os._exit(0)
    finally:
        os._exit(1)
