"""Opens what is served, and notices when a run has a newer checkpoint."""

import logging
import zlib
from contextlib import suppress
from pathlib import Path

from policies.config import ModelConfig
from policies.errors import UsageError
from policies.model import Model
from policies.roles import Roles
from policies.spec import EnvSpec
from rollick.agent import _agent_of, agent_of
from rollick.code import user_code
from rollick.demos import fitting, service_files
from rollick.evaluation import Playing, script_settings
from rollick.loading import env_roles
from rollick.loading.probing import read_env
from rollick.loading.stored_run import open_run
from rollick.serving.deciding import Player
from rollick.serving.options import Options
from rollick.store import checkpoints
from rollick.store.object_store import parse_url
from rollick.system import paths
from rollick.training.players import find_script
from rollout.envs.pool import Slot
from rollout.process_state import ProcessState
from rollout.scripts import Script

UNTRAINED = ModelConfig(critic="none", hidden=(1,))
# A refused checkpoint is tried again after this many looks, as the user may have trusted it.
LOOKS_TO_RETRY = 15

log = logging.getLogger("rollick")


class Source:
    """`player` is the first version. `refused` says why a newer checkpoint is not served."""

    def __init__(self, options: Options) -> None:
        self._options, self._looks = options, 0
        self.refused: str | None = None
        script = find_script(options.run)
        self.can_change = not (script or parse_url(options.run))
        self._stamp = self._stamp_now() if self.can_change else None
        if script:
            self.player = _script_player(script, options)
            return
        if options.env or options.data:
            raise UsageError("A run has its own spaces. --env and --data give those of a script.")
        self._fallback = None if options.fallback is None else find_script(options.fallback)
        if options.fallback is not None and not self._fallback:
            raise UsageError(f"--fallback is {options.fallback}. Give path/to/file.py:name.")
        self.player = self._run_player(options.trust)

    def look(self) -> bool:
        """Whether `player` has changed. It may be called while another thread uses the old one."""
        stamp, self._looks = self._stamp_now(), self._looks + 1
        if stamp == self._stamp and not (self.refused and self._looks % LOOKS_TO_RETRY == 0):
            return False
        self._stamp, was = stamp, self.player
        try:
            # --trust spoke for what was there at the start, and not for whatever comes later.
            player = self._run_player(trust=False)
            service_files.refuse_other_spaces("It", player.env_spec, "the one served", was.env_spec)
            if player.remembers != was.remembers:
                raise UsageError("Only one of it and the one served has memory.")
        except Exception as error:  # it may come from the user's own modules
            if str(error) != self.refused:
                log.warning(
                    "Still serving %s. The new checkpoint is refused: %s", was.version, error
                )
            self.refused = str(error)
            return False
        self.refused = None
        if player.version == was.version:
            return False
        log.info("Now serving %s.", player.version)
        self.player = player
        return True

    def _stamp_now(self) -> object:
        """It changes with the file that would be opened, also where a link is changed."""
        path = paths.existing(self._options.run).resolve()
        with suppress(OSError):
            if path.is_dir():
                best = path / checkpoints.FOLDER / checkpoints.BEST
                path = best if self._options.best else [*checkpoints.listed(path), best][0]
            status = path.stat()
            return path, status.st_ino, status.st_mtime_ns, status.st_size
        return None

    def _run_player(self, trust: bool) -> Player:
        options = self._options
        checkpoint = open_run(options.run, options.best, asked=options.settings, trust=trust)
        agent = agent_of(checkpoint)
        agent.greedy = agent.greedy if options.greedy is None else options.greedy
        checksum = int(agent.greedy)
        for array in checkpoint.learner["model"].values():
            checksum = zlib.crc32(array.tobytes(), checksum)
        version = f"step-{checkpoint.learner['steps']}-{checksum:08x}"
        return Player(agent, version, self._fallback, options.far if self._fallback else None)


def _script_player(script: Script, options: Options) -> Player:
    if options.fallback:
        raise UsageError("A script answers every request itself, so it takes no --fallback.")
    with ProcessState(ours=True):
        model = Model(_spaces(options), UNTRAINED).requires_grad_(False)
    texts = [Path(file).read_bytes() for file in user_code.files_of(script.policy)]
    version = f"{script.name.rpartition(':')[2]}-{zlib.crc32(b''.join(texts)):08x}"
    return Player(_agent_of(model, greedy=True), version, script)


def _spaces(options: Options) -> EnvSpec:
    if bool(options.env) == bool(options.data):
        raise UsageError("A script takes its spaces from --env or from --data. Give one of them.")
    if options.data:
        return fitting.spaces_of(options.data)
    values = script_settings(Playing(env=options.env, settings=options.settings))
    return read_env(env_roles.chosen(values).source, Roles(), values, Slot(1), plays_here=True)
