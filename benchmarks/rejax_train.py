"""Runs one workload with rejax, in the peers' environment, and prints JSON."""

import json
import os
import statistics
import sys
import time

import jax
import numpy as np

# Steps of each environment between two marks. Those steps and their updates are one program.
MARK_EVERY = 64


def draw(buffer, count, key):
    """With replacement, as on every other side. rejax's own draw ranks the whole buffer."""
    rows = jax.random.randint(key, (count,), 0, buffer.num_entries)
    return jax.tree.map(lambda column: column[rows], buffer.data)


def create(algo, envs, settings):
    import rejax
    from rejax.buffers import ReplayBuffer

    class Algorithm(rejax.get_algo(algo)):
        vmap_reset, vmap_step = staticmethod(envs.reset), staticmethod(envs.step)

        def shuffle_and_split(self, data, rng):
            """A single minibatch needs no shuffle."""
            if self.num_minibatches > 1:
                return super().shuffle_and_split(data, rng)
            return jax.tree.map(lambda x: x.reshape(1, self.iteration_size, *x.shape[2:]), data)

    ReplayBuffer.sample = draw
    return Algorithm.create(env=envs, **settings)


def main(algo, env, steps, seed, threads, num_envs, callback="buffer", **settings):
    # JAX starts a thread for each core that the process may use, as soon as rejax is imported.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    from benchmarks.rejax_envs import CompiledEnvs, PythonEnvs, Scored

    envs = CompiledEnvs(env) if ".py:" in env else PythonEnvs(env, num_envs, seed, callback)
    settings |= {"num_envs": num_envs, "total_timesteps": steps}
    trainer = create(algo, Scored(envs, MARK_EVERY), settings)
    iterations = MARK_EVERY // settings.get("num_steps", 1)

    def until_next_mark(state):
        return jax.lax.fori_loop(0, iterations, lambda _, one: trainer.train_iteration(one), state)

    state = trainer.init_state(jax.random.key(seed))
    state = jax.tree.map(jax.numpy.array, state)  # donated arrays must not share memory
    program = jax.jit(until_next_mark, donate_argnums=0).lower(state).compile()
    marks, returns = [], []
    while int(state.global_step) < steps:
        state = program(state)
        ended = np.array(state.env_state["ended"])  # which waits for the program
        marks.append((int(state.global_step), time.time()))
        returns += ended[~np.isnan(ended)].tolist()
    score = statistics.fmean(returns[-100:]) if returns else None
    print(json.dumps({"marks": marks, "return": score}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
