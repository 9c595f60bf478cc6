"""Answers the requests that wait at the same time together.

Most of a small policy's cost is in the calls to torch, however many rows they have. So the longer
a queue is, the faster it is worked off. No request waits for others that have yet to arrive.
"""

import asyncio
from typing import Any

from rollick.serving.messages import Act
from rollick.serving.service import Asked, Service

Waiting = tuple[Asked, asyncio.Future[dict[str, Any]]]


class Batcher:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._waiting: list[Waiting] = []
        self._episodes: set[str] = set()

    async def act(self, request: Act) -> dict[str, Any]:
        if request.episode_name in self._episodes:  # it needs the memory after the earlier one
            self._answer_all()
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append((self._service.read(request), answer))
        if request.episode_name is not None:
            self._episodes.add(request.episode_name)
        try:
            await asyncio.sleep(0)  # the other requests that have arrived join in
        finally:
            if not answer.done():
                self._answer_all()
        return await answer

    def _answer_all(self) -> None:
        waiting, self._waiting, self._episodes = self._waiting, [], set()
        self._answer(waiting)

    def _answer(self, waiting: list[Waiting]) -> None:
        try:
            answers = self._service.answer([asked for asked, _ in waiting])
        except Exception as error:
            if len(waiting) == 1:
                waiting[0][1].set_exception(error)
                return
            for one in waiting:  # so that only the request at fault fails
                self._answer([one])
            return
        for (_, future), answer in zip(waiting, answers, strict=True):
            future.set_result(answer)
