"""pgx. A game of one player is batched, and one of several is played in turns, copy by copy."""

import weakref
from typing import Any

import cloudpickle
import jax
import jax.numpy as jnp
from gymnasium import spaces

from rollout.envs.jax.adapter import Adapter, Outcome, Seen, any_key
from rollout.envs.jax.programs import Programs
from rollout.envs.jax.turns import JaxTurnEnv
from rollout.envs.jax.vector import JaxVectorEnv

# Equal games that are open together are compiled once. The key is the pickled game.
_open_games: weakref.WeakValueDictionary[bytes, Programs] = weakref.WeakValueDictionary()


def present(env: Any, copies: int) -> JaxVectorEnv | JaxTurnEnv:
    if env.num_players == 1:
        return JaxVectorEnv(Programs(Solitaire(env), copies))
    key = cloudpickle.dumps(env)
    if (programs := _open_games.get(key)) is None:
        programs = _open_games[key] = Programs(Game(env), 1)
    return JaxTurnEnv(JaxVectorEnv(programs), env.num_players)


class Solitaire(Adapter):
    def __init__(self, env: Any) -> None:
        self.env = env
        first = jax.eval_shape(env.init, any_key())  # `num_actions` would run it
        self.action_space = spaces.Discrete(first.legal_action_mask.shape[0])

    def reset(self, key: jax.Array) -> tuple[Any, Seen]:
        state = self.env.init(key)
        return state, self._seen(state)

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, Seen, Outcome]:
        after = self.env.step(state, action, key)
        reward = after.rewards[0] if self.env.num_players == 1 else after.rewards
        return after, self._seen(after), Outcome(reward, after.terminated, after.truncated, {})

    def _seen(self, state: Any) -> Seen:
        return Seen(state.observation, state.legal_action_mask)


class Game(Solitaire):
    """In the form that `JaxTurnEnv` reads."""

    def _seen(self, state: Any) -> Seen:
        """`observe` is giving up its argument for a player, which every game's `_observe` has."""
        players = jnp.arange(self.env.num_players, dtype=state.current_player.dtype)
        views = jax.vmap(self.env._observe, (None, 0))(state, players)
        views = views.at[state.current_player].set(state.observation)
        return Seen({"views": views, "player": state.current_player}, state.legal_action_mask)
