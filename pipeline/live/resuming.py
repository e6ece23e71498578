"""A study file and the control topic may still name a forgotten account. A resumed study must get past both."""

import numpy as np
from msgspec.structs import replace

from pipeline.config.kafka import KafkaSettings
from pipeline.config.study import Study
from pipeline.connectors.control_topic import ControlReader
from pipeline.results.forgetting.state import erased, forgotten_in
from pipeline.store.run import RunDirectory
from policy_state.sampling import hash_texts
from transforms.windows.wire import Control


def as_stored(study: Study) -> Study:
    """With the policy's parameters as `forget` left them in the stored state, so that the two still fit."""
    return replace(study, set=erased(study.set, forgotten_in(RunDirectory(study.out))))


class ForgetfulReader(ControlReader):
    """Leaves the forgotten out of a follow set that was sent before the order."""

    def __init__(self, kafka: KafkaSettings, topic: str, study: Study) -> None:
        super().__init__(kafka, topic, study.name)
        self._run = RunDirectory(study.out)
        self._checked: Control | None = None

    def poll(self, timeout: float) -> None:
        super().poll(timeout)
        if self.newest is not None and self.newest is not self._checked:
            if digests := forgotten_in(self._run):
                gone = np.isin(hash_texts(self.newest.accounts), np.fromiter(digests, np.uint64))
                kept = [account for account, is_gone in zip(self.newest.accounts, gone, strict=True) if not is_gone]
                self.newest = replace(self.newest, accounts=kept)
            self._checked = self.newest
