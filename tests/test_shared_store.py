"""The shared tier, against a real server. `RORQUAL_FAULTS=500` runs that many seeded faults instead of a few."""

import contextlib
import logging
import os
import random
import shutil
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from rorqual.errors import RequestError
from rorqual.stores import shared
from rorqual.stores.entries import Origin, Page, Point
from rorqual.stores.shared import SharedServer

ORIGIN = Origin("weights", "exact", 256, 70_000)
SLACK_SECONDS = 1.0  # for a machine that is busy with other tests; a call that hangs takes for ever


def key(number):
    return number.to_bytes(16) + b"\0"


def data(number):
    return random.Random(number).randbytes(ORIGIN.page_bytes)


def pages(numbers):
    return [(Page(key(n), key(n - 1) if n else None, n), data(n)) for n in numbers]


def point(number, anchor=b"anchor", turn=None):
    return Point(key(number), anchor, key(0), number, number % 2 == 0, turn)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def name_of(client, number):
    return client.keys(f"*:entry:{key(number).hex()}")[0]


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def takes_writes(store):
    store.write_pages(pages([999]))
    return store.read([key(999)]) == [data(999)]


def assert_acts_empty(store):
    store.write_pages(pages([1]))
    store.write_point(point(2), b"data", [b"turn"])
    store.touch([key(1)])
    assert (store.held([key(1)]), store.read([key(1)]), store.points([b"anchor"])) == ([False], [None], [])


@pytest.fixture
def connect(monkeypatch):
    monkeypatch.setattr(shared, "PAUSE_SECONDS", 0.05)
    with contextlib.ExitStack() as stack:
        yield lambda url, origin=ORIGIN: stack.enter_context(contextlib.closing(SharedServer(url))).store(origin)


@pytest.fixture
def store(shared_url, connect):
    return connect(shared_url)


def test_replicas_of_one_origin_share_their_entries(store, shared_url, connect):
    store.write_pages(pages(range(130)))  # three batches
    first, second = point(200, turn=b"turn"), replace(point(201, b"other"), parent=None)
    store.write_point(first, b"first")
    store.write_point(second, b"")
    replica, keys = connect(shared_url), [key(n) for n in range(131)]
    assert replica.held(keys) == [True] * 130 + [False]
    assert replica.read([*keys, key(200), key(201)]) == [*map(data, range(130)), None, b"first", b""]
    assert replica.points([b"anchor", b"none", b"other", b"anchor"]) == [first, second]
    assert replica.read([]) == replica.held([]) == replica.points([]) == []
    stranger = connect(shared_url, replace(ORIGIN, weights="others"))
    assert (stranger.read(keys[:1]), stranger.points([b"anchor"])) == ([None], [])


def test_a_held_page_keeps_its_data_and_a_held_point_takes_the_new(store):
    for content, whole in ((b"old", False), (b"new", True)):
        store.write_pages([(Page(key(1), None, 0), content)])
        store.write_point(replace(point(2), whole=whole), content)
    assert store.read([key(1), key(2)]) == [b"old", b"new"]
    assert store.points([b"anchor"]) == [point(2)]


def test_a_point_drops_those_of_the_turns_that_it_replaces(store, server_process):
    for earlier in (point(1), point(2, turn=b"a"), point(3, b"far", b"a"), point(4, turn=b"a"), point(4, turn=b"b")):
        store.write_point(earlier, b"data")
    store.write_point(point(5, turn=b"c"), b"data", [b"a", b"c"])
    assert server_process.client.dbsize() == 6  # three entries, an anchor and two turns
    assert [found.position for found in store.points([b"anchor", b"far"])] == [1, 4, 5]


def test_an_index_keeps_the_points_last_used_and_no_stale_hints(store, server_process, monkeypatch):
    monkeypatch.setattr(shared, "INDEX_POINTS", 3)
    client = server_process.client
    for number in range(10):
        store.write_point(point(number, turn=bytes([number])), b"data")
        store.touch([key(0)])
    assert client.dbsize() == 7
    client.delete(name_of(client, 8))
    assert store.points([b"anchor"]) == [point(9, turn=b"\x09"), point(0, turn=b"\0")]
    assert client.zcard(client.keys("*:anchor:*")[0]) == 2


def test_everything_expires_after_three_days_or_more_unless_it_is_used(store, server_process):
    client = server_process.client
    store.write_pages(pages([1]))
    store.write_point(point(2, turn=b"turn"), b"data")
    for name in client.keys("*"):
        assert client.ttl(name) >= 72 * 3600
        client.expire(name, 60)
    store.touch([key(1), key(2), key(3)])
    assert [client.ttl(name) >= 72 * 3600 for name in client.keys("*")] == [True] * 4


DAMAGE = {
    "flipped": lambda client, name, at: client.setbit(name, at, 1 - client.getbit(name, at)),
    "truncated": lambda client, name, at: client.set(name, client.get(name)[: at // 8]),
    "extended": lambda client, name, at: client.append(name, b"\0"),
    "swapped": lambda client, name, at: client.set(name, client.get(name_of(client, 0))),
    "retyped": lambda client, name, at: (client.delete(name), client.rpush(name, "foreign")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_a_logged_miss_that_can_be_written_again(store, server_process, caplog, damage):
    client, keys = server_process.client, [key(0), key(1), key(2)]
    for bit in (0, 40, 70, 100, 9000):  # both checksums, the length, the description and the data
        store.write_pages(pages([0, 1]))
        store.write_point(point(2), data(2))
        assert store.read(keys) == [data(0), data(1), data(2)]
        caplog.clear()
        for number in (1, 2):
            DAMAGE[damage](client, name_of(client, number), bit)
        assert store.points([b"anchor"]) in ([], [point(2)])
        assert store.read(keys) == [data(0), None, None]
        assert store.points([b"anchor"]) == []
        assert "damaged" in warnings(caplog)[0]


def test_a_foreign_value_in_the_place_of_an_index_is_replaced(store, server_process):
    store.write_point(point(1, turn=b"turn"), b"data")
    for name in server_process.client.keys("*:anchor:*") + server_process.client.keys("*:turn:*"):
        server_process.client.set(name, "foreign")
    store.write_point(point(2, turn=b"turn"), b"data")
    assert store.points([b"anchor"]) == [point(2, turn=b"turn")]


@pytest.mark.parametrize("fault", ["absent", "killed", "stalled", "locked"])
def test_an_unavailable_server_costs_one_wait_and_one_warning_and_comes_back(store, server_process, caplog, fault):
    if fault != "absent":
        assert takes_writes(store)
    if fault == "stalled":
        server_process.stall()
    elif fault == "locked":
        server_process.client.config_set("requirepass", "secret")
        server_process.client.client_kill_filter(_type="normal", skipme=True)
    else:
        server_process.kill()
    began = time.monotonic()
    for _ in range(10):
        assert_acts_empty(store)
        time.sleep(0.02)
    assert time.monotonic() - began < shared.PATIENCE_SECONDS + 0.2 + SLACK_SECONDS
    assert len(warnings(caplog)) == 1
    server_process.kill()
    server_process.start()
    eventually(lambda: takes_writes(store))


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_server_that_refuses_writes_is_still_read(store, server_process, caplog, fault):
    client = server_process.client
    store.write_point(point(1, turn=b"a"), b"data")
    with socket.create_server(("127.0.0.1", 0)) as silent_primary:
        client.config_set("maxmemory", 1) if fault == "full" else client.replicaof(*silent_primary.getsockname())
        for _ in range(3):
            store.write_point(point(2, turn=b"b"), b"data", [b"a"])
            store.touch([key(1)])
            assert not takes_writes(store)
            assert (store.points([b"anchor"]), store.read([key(1)])) == ([point(1, turn=b"a")], [b"data"])
            time.sleep(0.06)
        assert len(warnings(caplog)) == 1
        client.config_set("maxmemory", 0) if fault == "full" else client.replicaof("NO", "ONE")
    eventually(lambda: takes_writes(store))


def test_the_server_evicts_by_its_own_policy(store, server_process, caplog):
    server_process.client.config_set("maxmemory-policy", "allkeys-lru")
    server_process.client.config_set("maxmemory", 12 << 20)
    store.write_pages(pages(range(300)))
    found = store.read([key(n) for n in range(300)])
    assert all(value in (None, data(n)) for n, value in enumerate(found))
    assert 0 < found.count(None) < 300
    assert not warnings(caplog)


def test_a_reply_that_trickles_in_is_abandoned(connect, monkeypatch):
    monkeypatch.setattr(shared, "PATIENCE_SECONDS", 0.2)
    done = threading.Event()

    def trickle():
        with listener.accept()[0] as peer, contextlib.suppress(OSError):
            peer.recv(1000)
            peer.send(b"$70000\r\n")
            while not done.wait(0.02):
                peer.send(b"x")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=trickle, daemon=True).start()
        store, began = connect(f"valkey://127.0.0.1:{listener.getsockname()[1]}"), time.monotonic()
        assert store.read([key(1)]) == [None]
        assert time.monotonic() - began < 0.2 + SLACK_SECONDS
        done.set()


def test_a_long_transfer_goes_on_for_as_long_as_it_keeps_its_pace(store, monkeypatch):
    store.write_pages(pages(range(59)))
    send = SharedServer._send
    monkeypatch.setattr(SharedServer, "_send", lambda *args: (time.sleep(0.1), send(*args))[1])
    assert None not in store.read([key(n) for n in range(59)] * 12)  # 1.2 s, at 40 MB/s
    assert store.held([key(1)] * 512 * 3) == [True] * 512 * 3


def test_threads_share_a_store(store):
    def round_trip(start):
        store.write_pages(pages(range(start, start + 20)))
        return store.read([key(n) for n in range(start, start + 20)]) == [*map(data, range(start, start + 20))]

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(round_trip, range(0, 160, 10)))


def test_a_closed_server_holds_nothing(shared_url):
    server = SharedServer(shared_url)
    assert takes_writes(server.store(ORIGIN))
    server.close()
    assert_acts_empty(server.store(ORIGIN))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_a_url_gives_the_port_database_and_password_which_is_never_logged(server_process, connect, caplog):
    port = free_port()
    server_process.kill()
    server_process.start("--port", str(port), "--bind", "127.0.0.1")
    server_process.client.config_set("requirepass", "se/cr@t")
    assert takes_writes(connect(f"redis://:se%2Fcr%40t@127.0.0.1:{port}/3"))
    assert connect(f"unix://default:se%2Fcr%40t@{server_process.socket}?db=3").held([key(999)]) == [True]
    assert_acts_empty(connect(f"valkey://:hunter2@127.0.0.1:{port}"))
    assert f"valkey://127.0.0.1:{port}" in caplog.text and "hunter2" not in caplog.text


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_trusts_only_a_known_certificate_for_the_right_host(server_process, connect, tmp_path):
    port, certificate, private = free_port(), str(tmp_path / "certificate"), str(tmp_path / "private")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", private], check=True, capture_output=True)
    if "tls-port" not in server_process.client.config_get("tls-port"):
        pytest.skip("this server was built without TLS")
    server_process.kill()
    files = ("--tls-cert-file", certificate, "--tls-key-file", private)
    server_process.start("--tls-port", str(port), "--bind", "127.0.0.1", "--tls-auth-clients", "no", *files)
    assert takes_writes(connect(f"valkeys://127.0.0.1:{port}?ssl_ca_certs={certificate}"))
    assert not takes_writes(connect(f"rediss://127.0.0.1:{port}"))
    assert not takes_writes(connect(f"rediss://localhost:{port}?ssl_ca_certs={certificate}"))


@pytest.mark.parametrize(
    "url",
    [
        *("", "hunter2", "http://:hunter2@host", "redis://:hunter2@", "redis://:hunter2@[::1", b"redis://host"),
        *("redis://:hunter2@host:99999", "redis://:hunter2@host:0", "redis://:hunter2@host/first"),
        *("redis://user:hunter2/x@host", "redis://user:1#hunter2@host", "redis://user:1?hunter2@host"),
        *("redis://host?ssl_ca_certs=hunter2", "unix://:hunter2@relative/path", "unix://:hunter2/x@/path", "unix://"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(RequestError, match="shared store's URL") as refusal:
        SharedServer(url)
    assert "hunter2" not in str(refusal.value) and refusal.value.__context__ is None


FAULTS = ("killed", "stalled", "flushed", "full", *DAMAGE)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RORQUAL_FAULTS", 2 * len(FAULTS)))))
def test_a_fault_gives_no_wrong_answer_and_no_long_wait(server_process, connect, seed):
    chance, fault, client = random.Random(seed), FAULTS[seed % len(FAULTS)], server_process.client
    store = connect(server_process.url)
    written = {number: point(number, bytes([number % 3]), bytes([number])) for number in range(100, 106)}
    numbers, anchors = [*range(24), *written], [b"\0", b"\1", b"\2"]
    keys, contents, all_pages = [key(n) for n in numbers], [data(n) for n in numbers], pages(range(24))

    def write():
        store.write_pages(all_pages)
        for number, each in written.items():
            store.write_point(each, data(number))

    def look():
        """The numbers that are missed."""
        assert set(store.points(anchors)) <= set(written.values())
        store.touch(chance.sample(keys, 5))
        found = store.read(keys)
        assert all(value in (None, content) for value, content in zip(found, contents, strict=True))
        return {number for number, value in zip(numbers, found, strict=True) if value is None}

    write()
    if fault in DAMAGE:
        victims = set(chance.sample(numbers[1:], chance.randint(1, 5)))
        for number in sorted(victims):
            DAMAGE[fault](client, name_of(client, number), chance.randrange(8 * chance.choice([10, 100, 70_000])))
        assert look() == victims
    else:
        limit = chance.randrange(1, 3 << 20)
        strike = {
            "killed": server_process.process.kill,
            "stalled": server_process.stall,
            "flushed": client.flushall,
            "full": lambda: (client.flushall(), client.config_set("maxmemory", limit)),
        }[fault]
        timer = threading.Timer(chance.uniform(0, 0.03), strike)  # in the middle of some call
        timer.start()
        calls_after = 4
        while calls_after:
            calls_after -= not timer.is_alive()
            began = time.monotonic()
            chance.choice([write, look])()
            assert time.monotonic() - began < shared.PATIENCE_SECONDS + SLACK_SECONDS
        if fault == "killed":
            server_process.kill()
            server_process.start()
        server_process.resume()
        client.config_set("maxmemory", 0)
    eventually(lambda: write() or not look())
    assert set(store.points(anchors)) == set(written.values())
