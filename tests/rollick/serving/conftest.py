import pytest
from gymnasium import spaces

from tests.services import run_of, shop_run, with_scores


@pytest.fixture(scope="session")
def three(tmp_path_factory):
    """It takes its three actions with the probabilities 0.2, 0.5 and 0.3."""
    return run_of(tmp_path_factory.mktemp("three") / "run", spaces.Discrete(3), [0.2, 0.5, 0.3])


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """It always orders a pallet."""
    return with_scores(shop_run(tmp_path_factory.mktemp("shop")), [0, 0, 1])


@pytest.fixture(scope="session")
def recurrent(tmp_path_factory):
    actions = spaces.Tuple((spaces.Discrete(3), spaces.Box(-1, 1, (2,))))
    return run_of(tmp_path_factory.mktemp("recurrent") / "run", actions, model__memory="gru")
