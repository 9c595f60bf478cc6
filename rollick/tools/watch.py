"""Films a run's policy."""

import dataclasses
import io
import itertools
import logging
from collections.abc import Generator, Iterator
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from policies.errors import UsageError
from policies.parts import snapshot
from rollick.evaluation import open_match
from rollick.store import places
from rollick.store.object_store import Url
from rollick.tools.output import prepare
from rollout.envs.base import FAILURES, crashed
from rollout.evaluate import Evaluator

USUAL_FPS = 30
CHANNELS = (1, 3, 4)
# Colours from 0 to 1 that are added up may overshoot a little.
NEARLY_ONE = 2.0
# Browsers slow a GIF down whose frames are any shorter.
SHORTEST_GIF_FRAME_MS = 20

log = logging.getLogger("rollick")


def watch(run: str, out: str, episodes: int, frames: int, **playing: Any) -> Path | Url:
    path = prepare(out, {".gif": ["PIL"], ".mp4": ["PIL", "av"]}, "view")
    camera = _Camera(open_match(run, 1, render=True, **playing))
    if camera.match.env_spec.is_scene:
        raise UsageError(
            "A Unity scene draws in its own window. Watch it there, with `rollick eval --set "
            "env_args.time_scale=1 --set env_args.no_graphics=false`."
        )
    with closing(camera.film(episodes)) as film:
        pictures = itertools.chain([next(film)], itertools.islice(film, frames - 1))
        content = (_gif if path.suffix.lower() == ".gif" else _mp4)(pictures, camera.fps)
        if next(film, None) is not None:
            log.warning("The film is cut at %s frames. Raise --frames for more.", f"{frames:,}")
    places.write(path, content)
    return path


class _Camera:
    def __init__(self, match: Evaluator) -> None:
        self.match, self.fps = match, float(USUAL_FPS)
        self._taken: list[np.ndarray] = []

    def film(self, episodes: int) -> Generator[Any, None, None]:
        """Pillow images, all of the first one's size."""
        from PIL import Image

        size, match = None, self.match
        with match.new_pool() as pool:
            for number in range(episodes):
                for _ in dataclasses.replace(
                    match, first=number, pool=pool, look=self._take
                ).steps():
                    while self._taken:
                        picture = Image.fromarray(self._taken.pop(0)).convert("RGB")
                        yield picture.resize(size := size or picture.size)

    def _take(self, env: Any) -> None:
        try:
            frame = snapshot(env.render())
            if self.match.env_spec.batched and (isinstance(frame, list) or np.ndim(frame) == 4):
                frame = frame[0]  # of the first copy
        except NotImplementedError:
            frame = None
        except FAILURES as error:
            raise crashed(self.match.name, error) from error
        if (picture := _as_bytes(np.asarray(frame))) is None:
            raise UsageError(
                f"{self.match.name} draws no picture. Have it take `render_mode`, and with "
                "'rgb_array' return [height, width, 3] bytes from render()."
            )
        self._taken.append(picture)
        self.fps = getattr(env, "metadata", {}).get("render_fps") or USUAL_FPS


def _as_bytes(frame: np.ndarray) -> np.ndarray | None:
    """A grey or colour picture, with its channels first or last, and from 0 to 255 or to 1."""
    if frame.ndim == 3 and frame.shape[2] not in CHANNELS and frame.shape[0] in CHANNELS:
        frame = np.moveaxis(frame, 0, 2)
    if frame.ndim == 3 and frame.shape[2] == 1:
        frame = frame[:, :, 0]
    is_picture = frame.ndim == 2 or (frame.ndim == 3 and frame.shape[2] in CHANNELS)
    if not is_picture or frame.dtype.kind not in "biuf":
        return None
    if frame.dtype.kind in "bf" and frame.max() <= NEARLY_ONE:
        frame = np.rint(frame * 255.0)
    return frame.clip(0, 255).astype(np.uint8)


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
