"""Sells trips at the fares that a service sets: python examples/loop/client.py TRIPS SEED"""

import http.client
import json
import statistics
import sys
import time

import numpy as np
from fares import Trip

service = http.client.HTTPConnection("127.0.0.1", 8000)


def post(path, **body):
    text = json.dumps(body, default=np.ndarray.tolist)
    service.request("POST", path, text.encode(), {"Content-Type": "application/json"})
    response = service.getresponse()
    answer = json.load(response)
    if response.status != 200:
        sys.exit(answer["error"])
    return answer


def sell(env, episode):
    obs, _ = env.reset()
    takings, terminated = 0, False
    while not terminated:
        answer = post("/act", observation=obs, episode=episode)
        obs, reward, terminated, _, _ = env.step(answer["action"])
        post("/reward", id=answer["id"], reward=reward, terminated=terminated)
        takings += reward
    return takings


def wait_for_service():
    for _ in range(1200):
        try:
            return service.connect()
        except ConnectionRefusedError:
            time.sleep(0.1)
    sys.exit("No service listens on port 8000.")


trips, seed = map(int, sys.argv[1:])
env = Trip()
env.reset(seed=seed)
wait_for_service()
returns = [sell(env, f"trip-{seed}-{number}") for number in range(trips)]
margin = 1.96 * statistics.stdev(returns) / trips**0.5
print(f"Mean return {statistics.mean(returns):.1f} ± {margin:.1f} over {trips:,} trips.")
