"""The latency and the memory of `rollick serve`, with its log on: python -m benchmarks.serving

The client is on the same machine. For latency it sends at a fixed rate, and counts from when each
request was due, so a stall counts against every request that it holds up.
"""

import argparse
import collections
import contextlib
import itertools
import json
import re
import select
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import rollick

ROOT = Path(__file__).parent.parent
ROLLICK = [sys.executable, "-m", "rollick"]
RATE, MOST_P99_MS, MOST_GROWTH_MB = 2000, 10, 5
CONNECTIONS, WARM_UP, EPISODE_STEPS = 32, 500, 5
WORKLOADS = "vector", "table", "recurrent", "memory"


def keep_stock(row):
    return "box" if row["stock"] < 4 else "nothing"


def trained(workload, folder):
    """The service's arguments, and a function that draws an observation."""
    run, rng = folder / "run", np.random.default_rng(0)
    arguments = [run, "--explore", "0.1", "--log", folder / "log"]
    if workload != "table":
        settings = {} if workload == "vector" else {"model.memory": "gru"}
        rollick.train("ppo", "CartPole-v1", steps=2000, workers=0, out=run, settings=settings)
        # Some episodes are never ended, and these fill the service's memory early on.
        return [*arguments, "--max-episodes", "1000"], lambda: rng.normal(0, 0.05, 4).tolist()
    table, data = folder / "shop.csv", folder / "shop.data"
    subprocess.run([sys.executable, ROOT / "examples/shop_logs.py", table], check=True)
    columns = "--observation=week,stock,season", "--action=order", "--reward=profit"
    command = [*ROLLICK, "import", table, *columns, "--out", data]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    rollick.train("cql", steps=100, workers=0, out=run, settings={"data": str(data)})

    def row():
        return {"week": int(rng.integers(20)), "stock": int(rng.integers(9)), "season": "winter"}

    return [*arguments, "--fallback", f"{__file__}:keep_stock"], row


@contextlib.contextmanager
def serving(arguments, folder):
    said = folder / "said"
    command = [*ROLLICK, "serve", *arguments, "--port", "0"]
    with said.open("w") as file, psutil.Popen(command, stderr=file) as process:
        try:
            while not (found := re.search(r"127\.0\.0\.1:(\d+)\.", said.read_text())):
                if process.poll() is not None:
                    sys.exit(said.read_text())
                time.sleep(0.1)
            yield process, int(found[1])
        finally:
            process.terminate()


def decisions(observe, name):
    """One client's requests: only decisions, in episodes."""
    for count in itertools.count():
        yield "/act", {"observation": observe(), "episode": f"{name}-{count // EPISODE_STEPS}"}


def with_rewards(observe, name):
    """Each decision is rewarded, and every other episode is ended."""
    for count, request in enumerate(decisions(observe, name), 1):
        answer = yield request
        is_last = count % (2 * EPISODE_STEPS) == 0
        yield "/reward", {"id": answer["id"], "reward": 1.0, "terminated": is_last}


class Connection:
    def __init__(self, port, requests):
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.requests, self.answer, self.received, self.due = requests, None, b"", 0.0

    def fileno(self):
        return self.socket.fileno()

    def send(self, due):
        path, body = self.requests.send(self.answer)
        text, self.due = json.dumps(body), due
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        self.socket.sendall(f"{head}Content-Length: {len(text)}\r\n\r\n{text}".encode())

    def has_answer(self):
        if not (more := self.socket.recv(2**16)):
            sys.exit("The service closed a connection.")
        self.received += more
        head, whole, body = self.received.partition(b"\r\n\r\n")
        if not whole or len(body) < int(re.search(rb"content-length: (\d+)", head)[1]):
            return False
        if not head.startswith(b"HTTP/1.1 200"):
            sys.exit(f"The service answered {self.received!r}.")
        self.answer, self.received = json.loads(body), b""
        return True


def load(connections, count, rate=None):
    """The seconds that each of `count` requests took. Without a `rate`, none waits to be sent."""
    idle, busy, seconds = collections.deque(connections), set(), []
    start, sent = time.perf_counter(), 0
    while len(seconds) < count:
        wait = None
        while idle and sent < count:
            now = time.perf_counter()
            if (due := start + sent / rate if rate else now) > now:
                wait = due - now
                break
            busy.add(connection := idle.popleft())
            connection.send(due)
            sent += 1
        for connection in select.select(busy, [], [], wait)[0]:
            if connection.has_answer():
                seconds.append(time.perf_counter() - connection.due)
                busy.remove(connection)
                idle.append(connection)
    return np.array(seconds)


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def latency(process, connections, options):
    count, before = int(RATE * options.seconds), cpu_seconds(process)
    p50, p99, most = np.percentile(load(connections, count, RATE) * 1e3, [50, 99, 100])
    cost = (cpu_seconds(process) - before) / count * 1e6
    start = time.perf_counter()
    load(connections, count // 3)
    highest = count // 3 / (time.perf_counter() - start)
    return p99 < MOST_P99_MS, (
        f"at {RATE:,} requests/s, median {p50:.2f} ms, 99th percentile {p99:.2f} ms, longest "
        f"{most:.1f} ms, {cost:.0f} CPU-µs each. At most {highest:,.0f} requests/s."
    )


def memory(process, connections, options):
    sizes = []
    for _ in range(10):
        load(connections, options.requests // 10)
        sizes.append(process.memory_info().rss / 1e6)
    listed = ", ".join(f"{size:.1f}" for size in sizes)
    is_flat = max(sizes) - sizes[0] < MOST_GROWTH_MB
    return is_flat, f"MB after each tenth of {options.requests:,} requests: {listed}."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="|".join(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=30, help="of each latency measurement")
    parser.add_argument("--requests", type=int, default=1_000_000, help="for `memory`")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)}")
    missed = []
    for workload in options.workloads or WORKLOADS:
        measure, requests = (memory, with_rewards) if workload == "memory" else (latency, decisions)
        with tempfile.TemporaryDirectory() as folder:
            arguments, observe = trained(workload, Path(folder))
            with serving(arguments, Path(folder)) as (process, port):
                connections = [Connection(port, requests(observe, n)) for n in range(CONNECTIONS)]
                load(connections, WARM_UP)
                is_met, line = measure(process, connections, options)
        print(f"{workload}: {line}", flush=True)
        missed += [] if is_met else [workload]
    sys.exit(f"Missed the target: {', '.join(missed)}." if missed else 0)


if __name__ == "__main__":
    main()
