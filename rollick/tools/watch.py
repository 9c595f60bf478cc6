"""Films a run's policy."""

import dataclasses
import io
import itertools
import logging
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from policies.errors import UsageError
from rollick import storage
from rollick.evaluation import open_match
from rollick.tools.output import prepare
from rollout.play import Match
from rollout.ticks import crashed

USUAL_FPS = 30
# Browsers slow a GIF down whose frames are any shorter.
SHORTEST_GIF_FRAME_MS = 20

log = logging.getLogger("rollick")


def watch(run: str, out: str, episodes: int, frames: int, **playing: Any) -> Path:
    path = prepare(out, {".gif": ["PIL"], ".mp4": ["PIL", "av"]}, "view")
    camera = _Camera(open_match(run, 1, render=True, **playing))
    film = camera.film(episodes)
    pictures = itertools.chain([next(film)], itertools.islice(film, frames - 1))
    content = (_gif if path.suffix.lower() == ".gif" else _mp4)(pictures, camera.fps)
    if next(film, None) is not None:
        log.warning("The film is cut at %s frames. Raise --frames for more.", f"{frames:,}")
    storage.write_atomically(path, content)
    return path


class _Camera:
    def __init__(self, match: Match) -> None:
        self.match, self.fps = match, float(USUAL_FPS)
        self._taken: list[np.ndarray] = []

    def film(self, episodes: int) -> Iterator[Any]:
        """Pillow images, all of the first one's size."""
        from PIL import Image

        size = None
        for seed in range(self.match.seed, self.match.seed + episodes):
            for _ in dataclasses.replace(self.match, seed=seed, look=self._take).steps():
                while self._taken:
                    picture = Image.fromarray(self._taken.pop(0)).convert("RGB")
                    yield picture.resize(size := size or picture.size)

    def _take(self, env: Any) -> None:
        try:
            frame = env.render()
        except NotImplementedError:
            frame = None
        except Exception as error:
            raise crashed(self.match.name, error) from error
        if np.ndim(frame) != 3 or np.shape(frame)[2] not in (3, 4):
            raise UsageError(
                f"{self.match.name} draws no picture. Have it take `render_mode`, and with "
                "'rgb_array' return [height, width, 3] bytes from render()."
            )
        self._taken.append(np.array(frame, dtype=np.uint8))
        self.fps = getattr(env, "metadata", {}).get("render_fps") or USUAL_FPS


def _gif(pictures: Iterator[Any], fps: float) -> bytes:
    file, duration = io.BytesIO(), max(1000 / fps, SHORTEST_GIF_FRAME_MS)
    next(pictures).save(
        file, "GIF", save_all=True, append_images=pictures, duration=duration, loop=0
    )
    return file.getvalue()


def _mp4(pictures: Iterator[Any], fps: float) -> bytes:
    import av

    file, first = io.BytesIO(), next(pictures)
    with av.open(file, "w", format="mp4") as video:
        stream = video.add_stream("h264", rate=Fraction(fps).limit_denominator(1000))
        stream.width, stream.height = (side + side % 2 for side in first.size)  # H.264 needs even
        for picture in itertools.chain([first], pictures):
            video.mux(stream.encode(av.VideoFrame.from_image(picture)))
        video.mux(stream.encode(None))
    return file.getvalue()
