"""What the service does with a request, apart from HTTP.

Its methods are called from one thread, and never wait. A request for a decision is first read,
and then answered together with others. One that is refused has changed no policy's memory.
"""

import logging
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from policies.errors import RunError, UsageError
from rollick.demos import service_files
from rollick.output import console, endings
from rollick.serving.deciding import Carried, Decided, Question, decide
from rollick.serving.decision_log import DecisionLog, Ids
from rollick.serving.episodes import Episodes, Kept
from rollick.serving.messages import LONGEST_NAME, Act, Answer, Refusal, Reward
from rollick.serving.metrics import Metrics
from rollick.serving.mixture import Chance
from rollick.serving.opening import Source
from rollick.serving.options import Options

MOST_AGENTS = 1024
# Then it reports good health again, or no balancer would send it the request that shows that.
FAILING_S = 10.0

log = logging.getLogger("rollick")


class Asked(NamedTuple):
    """A request that has been read, with a question for each agent, and the step of its memory."""

    request: Act
    observations: dict[Any, Any]
    questions: dict[Any, Question]
    steps: dict[Any, int]


class Made(NamedTuple):
    """One agent's decision."""

    asked: Asked
    agent: Any
    decided: Decided


class Service:
    def __init__(self, options: Options, replica: str = "") -> None:
        console.speak_up()
        self.options, self.source = options, Source(options)
        self._env_spec = self.source.player.env_spec
        self.log = DecisionLog(options.log, self._env_spec) if options.log else None
        self.episodes = Episodes(options.memory_s, options.max_episodes)
        self.metrics = Metrics(self.source, self.episodes, replica)
        self._failure, self._failed_at = "", -math.inf
        self._chance, self._unlogged = Chance(options.explore, options.seed), Ids()
        self._agents = {str(agent): agent for agent in self._env_spec.agents}

    def read(self, request: Act) -> Asked:
        """An episode's earlier request must have been answered by now."""
        episode = request.episode_name
        if request.step and episode is None:
            raise Refusal("step", "`step` counts within an episode. Give `episode` too.")
        asked = Asked(request, self._by_agent("observation", request.observation), {}, {})
        masks = {} if request.mask is None else self._by_agent("mask", request.mask)
        newest = self.source.player
        for agent, obs in asked.observations.items():
            kept = self._kept(episode, agent, request.step) if newest.remembers else None
            player, carried, asked.steps[agent] = kept[:3] if kept else (newest, Carried(), 0)
            try:
                asked.questions[agent] = player.question(agent, obs, masks.get(agent), carried)
            except (RunError, UsageError) as error:
                log.error("%s", error)
                raise Refusal(None, f"The script failed: {endings.describe(error)}.", 500) from None
        return asked

    def answer(self, requests: Sequence[Asked]) -> list[dict[str, Any]]:
        """All of them are answered, logged and remembered, or none is."""
        questions = [one for asked in requests for one in asked.questions.values()]
        decided = iter(decide(questions, self._chance))
        made = [
            Made(asked, agent, next(decided)) for asked in requests for agent in asked.questions
        ]
        answers = map(self._answered, made, self._logged(made))
        return [
            self._body(asked.request, {agent: next(answers) for agent in asked.questions})
            for asked in requests
        ]

    def reward(self, request: Reward) -> dict[str, Any]:
        if not self.log:
            raise Refusal("id", "No `id` is known, as the service was started without --log.", 404)
        if not self.log.knows(request.id):
            raise Refusal("id", f"`id` is {request.id!r}, which is not in this log.", 404)
        entry = service_files.Reward(request.id, self.log.now(), request.reward, request.terminated)
        try:
            self.log.write([entry])
        except RunError as error:
            raise self._unwritten(error) from None
        if request.terminated:
            self.episodes.end(request.id)
        self.metrics.count_reward(request.reward)
        return {"id": request.id}

    def sync(self) -> None:
        """This one waits for the disk, and is called from another thread."""
        try:
            if self.log:
                self.log.sync()
        except OSError as error:
            self._unwritten(RunError(f"Cannot write the log: {error.strerror}."))

    def failure(self) -> str | None:
        """Why the log could not be written, if that was lately."""
        return self._failure if time.monotonic() < self._failed_at + FAILING_S else None

    def _by_agent(self, field: str, given: Any) -> dict[Any, Any]:
        if self._env_spec.kind == "single":
            return {None: given}
        if self._env_spec.kind == "tuple" and isinstance(given, list):
            given = {str(agent): value for agent, value in enumerate(given)}
        if not (isinstance(given, dict) and 0 < len(given) <= MOST_AGENTS):
            like = f'{{"{self._env_spec.agents[0]}": ...}}'
            raise Refusal(field, f"`{field}` needs 1 to {MOST_AGENTS} agents' own, as {like}.")
        if max(map(len, given)) > LONGEST_NAME:
            raise Refusal(field, f"`{field}`: an agent's name may have {LONGEST_NAME} characters.")
        return {self._agents.get(name, name): value for name, value in given.items()}

    def _kept(self, episode: str | None, agent: Any, step: int | None) -> Kept | None:
        kept = None if episode is None or step == 0 else self.episodes.get((episode, agent))
        if step and step != (steps := kept.steps if kept else 0):
            raise Refusal(
                "step",
                f"`step` is {step}, but the service remembers {steps} decisions of this episode. "
                "A request was lost or repeated, or the memory was forgotten. Begin a new episode, "
                "or leave out `step` to go on with what is remembered.",
                409,
            )
        return kept

    def _answered(self, made: Made, new_id: str) -> Answer:
        """Also remembers and counts the decision."""
        asked, agent, decided = made
        episode, player, step = asked.request.episode_name, asked.questions[agent].player, None
        if player.remembers and episode is not None:
            step = asked.steps[agent]
            self.episodes.keep((episode, agent), player, decided.carried, step + 1, new_id)
        answer = Answer(
            action=decided.action,
            id=new_id,
            propensity=decided.propensity,
            version=player.version,
            explored=decided.explored,
            fallback=decided.reason is not None,
            reason=decided.reason,
            step=step,
        )
        self.metrics.count_decision(answer)
        return answer

    def _body(self, request: Act, answers: dict[Any, Answer]) -> dict[str, Any]:
        """With several agents, every field is by agent."""
        if self._env_spec.kind == "single":
            return answers[None]._asdict()
        columns = zip(Answer._fields, zip(*answers.values(), strict=True), strict=True)
        if isinstance(request.observation, list):
            return dict(columns)
        return {field: dict(zip(answers, values, strict=True)) for field, values in columns}

    def _logged(self, made: Sequence[Made]) -> list[str]:
        """The decisions' ids, once they are in the log."""
        if not self.log:
            return [self._unlogged.new() for _ in made]
        try:
            ids = self.log.new_ids(len(made))
            entries = [
                service_files.Decision(
                    id=new_id,
                    time=self.log.now(),
                    episode=asked.request.episode_name,
                    step=asked.request.step,
                    agent=agent,
                    group=decided.group,
                    observation=asked.observations[agent],
                    items=decided.items,
                    mask=decided.mask,
                    action=decided.action,
                    propensity=decided.propensity,
                    version=asked.questions[agent].player.version,
                    explored=decided.explored,
                    fallback=decided.reason is not None,
                )
                for new_id, (asked, agent, decided) in zip(ids, made, strict=True)
            ]
            self.log.write(entries)
        except TypeError:
            raise Refusal("observation", "`observation` has a whole number over 64 bits.") from None
        except RunError as error:
            raise self._unwritten(error) from None
        return ids

    def _unwritten(self, error: RunError) -> Refusal:
        if not self.failure():
            log.error("%s Requests are refused until it can be written.", error)
        self._failure, self._failed_at = str(error), time.monotonic()
        return Refusal(None, f"{error} What cannot be logged is not answered.", 503)
