"""gymnax's CartPole, which Rollick compiles and batches. It needs `gymnax`.

rollick train ppo examples/gymnax_cartpole.py:make --steps 200000
"""

import gymnax


def make():
    return gymnax.make("CartPole-v1")
