"""A simulator in another process that runs its own loop, and asks for each decision.

rollick train ppo examples/external.py:make_env --steps 30000 --set envs_per_worker=4

Run as a program, this file is that simulator: a tank whose level is to be held at a half. It could
be written in any language. It prints a line of JSON for each decision, and reads the answer.
"""

import json
import random
import subprocess
import sys

HOURS = 50


def tank():
    for line in sys.stdin:  # each episode begins with its seed
        rng = random.Random(int(line))
        level, reward = rng.random(), 0.0
        for _ in range(HOURS):
            print(json.dumps({"level": level, "reward": reward, "over": False}), flush=True)
            if (answer := sys.stdin.readline()) in ("", "stop\n"):
                break
            level = min(max(level + 0.1 * int(answer) - rng.uniform(0, 0.1), 0), 1)
            reward = -abs(level - 0.5)
        else:
            print(json.dumps({"level": level, "reward": reward, "over": True}), flush=True)


def make_env():
    from gymnasium import spaces

    import rollick

    class Tank(rollick.ExternalEnv):
        def __init__(self):
            super().__init__(self.simulate, spaces.Box(0, 1, (1,)), spaces.Discrete(2))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self.process = subprocess.Popen([sys.executable, __file__], **pipes)

        def simulate(self, decide, seed):
            self.send(seed)
            while not (message := json.loads(self.process.stdout.readline()))["over"]:
                answer = "stop"  # which it gets if the episode is abandoned
                try:
                    answer = decide([message["level"]], message["reward"])
                finally:
                    self.send(answer)
            return [message["level"]], message["reward"], False, True, {}

        def send(self, value):
            print(value, file=self.process.stdin, flush=True)

        def close(self):
            super().close()
            self.process.communicate()

    return Tank()


if __name__ == "__main__":
    tank()
