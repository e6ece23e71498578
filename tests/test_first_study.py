"""docs/first-study.md works as written, from an installed wheel, on a real broker."""

import os
import re
import subprocess
from xml.etree import ElementTree

import pandas as pd
import pytest

from tests.pipeline.runs import files_holding
from tests.pipeline.studies import summary_of
from tests.support import ROOT
from tests.wheel import installed  # noqa: F401 (a fixture)


@pytest.mark.kafka
def test_every_command_of_the_page(java, installed, tmp_path):  # noqa: F811
    page = (ROOT / "docs" / "first-study.md").read_text()
    environment = os.environ | {"PATH": f"{installed}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    run, said = tmp_path / "climate-run", {}
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        done = subprocess.run(line, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
        assert "Traceback" not in done.stderr, done.stderr
        said[line.split()[1]] = done.stdout
        if line.startswith("earshot up"):
            assert "95% interval" in (run / "report.html").read_text()

    assert "Ready" in said["check"]
    assert "climate: stopped" in said["status"]
    assert "Earned" in said["why"]
    assert "of exposure" in said["forget"]
    assert summary_of(run)["mode"] == "live"
    assert (tmp_path / "demo/run/report.html").exists()

    posts, exposure = (pd.read_csv(tmp_path / "tables" / name) for name in ("posts.csv", "exposure.csv"))
    assert posts["on_topic"].sum() > 500
    assert exposure["window_start"].nunique() == 11 * 24 - 1  # nobody is known in the first hour
    assert ElementTree.parse(tmp_path / "network.graphml").findall(".//{*}edge")
    assert files_holding(run, "synthetic_00079") == files_holding(tmp_path / "tables", "synthetic_00079") == []
