"""Run the whole live loop, with a real Kafka on this machine, on a recording of the synthetic network."""

import pyarrow.parquet as pq

from pipeline.connectors.registry import load_study
from pipeline.experiments.demo.network import generate
from pipeline.experiments.demo.run import RUN, STREAM, require_room
from pipeline.live.supervisor import up
from pipeline.store import files
from pipeline.store.run import RunDirectory

DAYS = 4
STUDY, _BROKER = "demo.toml", "demo.kafka"
_SETTINGS = f"""\
# A study that starts from its topic alone. It keeps every match, and the whole timelines of a changing panel.
keywords = ["climate", "emissions", "carbon", "warming", "solar"]
discover = "topic"
keep_matches = true
k = 30
window = "1h"
out = "{RUN}"

[source]
type = "recording"  # invented posts, played as fast as the loop takes them
files = "{STREAM}"
"""


def run_live_demo(folder: str, *, overwrite: bool, seed: int) -> RunDirectory:
    """Write the recording and a study file into a folder, and run `earshot up` on them."""
    require_room(folder, {STREAM, STUDY, RUN, _BROKER}, overwrite=overwrite)
    for name in (RUN, _BROKER):
        files.delete(files.join(folder, name))
    with files.replacing(files.join(folder, STREAM)) as file:
        pq.write_table(generate(days=DAYS, seed=seed).drop_columns("subject"), file)
    path = files.join(folder, STUDY)
    files.write(path, _SETTINGS.encode())
    study = load_study(path)
    up(path, study, [])
    return RunDirectory(study.out)
