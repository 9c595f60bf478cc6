"""watch and plot."""

import itertools
import json

import av
import numpy as np
import pytest
import torch
from PIL import Image

from rollick import UsageError
from rollick.tools.plot import curves, plot
from rollick.tools.watch import watch
from tests.envs import Counter
from tests.helpers import ENVS, train

PLAYING = {"seed": 0, "sample": False, "best": False, "env": None}


class Painter(Counter):
    """Each picture's brightness is the time. Its sides are odd."""

    def __init__(self, render_mode=None):
        super().__init__(length=4)

    def render(self):
        return np.full((21, 33, 3), 50 * self.time, np.uint8)


def brightness(path):
    if path.suffix == ".mp4":
        with av.open(path) as video:
            return [round(f.to_ndarray(format="rgb24").mean() / 50) for f in video.decode(video=0)]
    with Image.open(path) as film:
        frames = (film.seek(n) or np.mean(film.convert("L")) for n in range(film.n_frames))
        return [round(frame / 50) for frame in frames]


@pytest.mark.parametrize("name", ["a film.gif", "-é: %d.mp4"])
def test_a_film_shows_whole_episodes_up_to_its_limit(name, tmp_path, caplog):
    train(tmp_path, "ppo", Painter)
    playing = PLAYING | {"env": Painter}
    assert brightness(watch(tmp_path, tmp_path / name, 2, 10, **playing)) == [0, 1, 2, 3, 4] * 2
    assert "cut" not in caplog.text
    assert brightness(watch(tmp_path, tmp_path / name, 2, 3, **playing)) == [0, 1, 2]
    assert "cut at 3 frames" in caplog.text


@pytest.mark.parametrize(
    "change", [lambda x: x / 255, lambda x: x[:, :, 0], lambda x: torch.tensor(x).permute(2, 0, 1)]
)
def test_frames_are_filmed_as_they_look(change, tmp_path):
    class Other(Painter):
        def render(self):
            return change(super().render())

    train(tmp_path, "ppo", Other)
    film = watch(tmp_path, tmp_path / "a.gif", 1, 10, **PLAYING | {"env": Other})
    assert brightness(film) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.gif", "draws no picture"),
        ("a.avi", "must end in .gif or .mp4"),
        ("config.yaml/a.gif", "Cannot write"),
    ],
)
def test_a_film_that_cannot_be_made_is_refused(name, message, tmp_path):
    train(tmp_path, "ppo", f"{ENVS}:Counter")
    with pytest.raises(UsageError, match=message):
        watch(tmp_path, tmp_path / name, 1, 10, **PLAYING)
    assert not list(tmp_path.glob("a.*"))


@pytest.fixture
def runs(tmp_path):
    for lr, seed in itertools.product((1, 2), range(3)):
        (folder := tmp_path / f"{lr}-{seed}").mkdir()
        (folder / "config.yaml").write_text(f"algo: ppo\nenv: a.py:$_x$\nseed: {seed}\nlr: {lr}")
        lines = [
            {"steps": n, "time_s": n / 2, "return_mean": lr * n + seed or None} for n in range(4)
        ]
        text = "".join(json.dumps(line) + "\n" for line in lines)
        (folder / "metrics.jsonl").write_text(text + '{"steps": 9')
    return tmp_path


def test_seeds_make_one_curve_with_their_spread(runs):
    slow, fast = curves([runs, runs / "1-0"], "time_s", "return_mean")
    assert [(c.label, c.runs) for c in (slow, fast)] == [
        (f"ppo on $_x$, lr={n}", 3) for n in (1, 2)
    ]
    assert np.array(fast[2:6]).tolist() == [[0.5, 1, 1.5], [3, 5, 7], [2, 4, 6], [4, 6, 8]]
    with Image.open(plot([runs], runs / "curves.png", "steps", "return_mean")) as picture:
        assert len(picture.getcolors(2**24)) > 10


def test_a_plot_without_data_is_refused(runs):
    with pytest.raises(UsageError, match="The nearest is `return_mean`"):
        curves([runs], "steps", "return")
    with pytest.raises(UsageError, match="There is no run"):
        curves([runs / "missing"], "steps", "return_mean")
