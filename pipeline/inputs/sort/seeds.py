"""Match seeds, which people type in any case, to accounts as a recording spells them."""

from collections import defaultdict
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.inputs.sort import scratch
from pipeline.inputs.sort.job import SortJob
from pipeline.store import files


def spelled_as_recorded(job: SortJob, seeds: Sequence[str]) -> tuple[list[str], list[str]]:
    """The accounts that the seeds stand for, and those of them that the spilled posts never name."""
    wanted = pa.array([seed.lower() for seed in seeds], pa.string())
    spellings: dict[str, set[str]] = defaultdict(set)
    for name in files.names(job.path("blocks")) if seeds else []:
        block = scratch.read_table(job.path("blocks", name))
        for accounts in (block["author"].unique(), block["target"].unique()):
            for account in accounts.filter(pc.is_in(pc.utf8_lower(accounts), value_set=wanted)).to_pylist():
                spellings[account.lower()].add(account)
    accounts = [account for seed in seeds for account in sorted(spellings.get(seed.lower(), [seed]))]
    return accounts, [seed for seed in seeds if seed.lower() not in spellings]
