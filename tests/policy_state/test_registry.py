"""Finding policies, checking their parameters, and using the package as a plain library."""

import re
import subprocess
import sys
from importlib import import_module
from pkgutil import iter_modules

import numpy as np
import pytest

from policy_state import EarshotError, Listener, Policy, Rules, policies, policy_names
from policy_state.registry import policy_type, read_parameters
from tests.support import ROOT


def example(heading):
    """The first Python block under a heading of the manual."""
    section = (ROOT / "docs" / "policies.md").read_text(encoding="utf-8").partition(f"## {heading}\n")[2]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]


def test_the_library_example_runs_without_the_pipeline():
    code = example("As a library")
    check = "import sys; assert not {'apache_beam', 'pipeline', 'transforms'} & set(sys.modules)"
    done = subprocess.run([sys.executable, "-c", code + check], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout == "['ada', 'eve']\n", done.stderr
    assert done.returncode == 0, done.stderr
    assert len(code.splitlines()) <= 10


def test_another_package_adds_the_manuals_policy_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "my_policies.py").write_text(example("Adding a policy"))
    metadata = tmp_path / "my_policies-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: my-policies\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[earshot.policies]\nrecency = my_policies:Recency\n")
    monkeypatch.syspath_prepend(tmp_path)

    assert "recency" in policy_names()
    listener = Listener(Rules(k=1, policy="recency", params={"speed": "0.25"}))
    listener.add(["a", "b"])
    listener.learn(0, {"a": 0.0, "b": 0.6})
    choice = Listener.from_bytes(listener.to_bytes()).choose(1)
    assert (choice.accounts, choice.scores.tolist()) == (["b"], [0.9])


def test_the_manual_has_a_row_for_every_policy():
    manual = (ROOT / "docs" / "policies.md").read_text(encoding="utf-8")
    first_cells = " ".join(re.findall(r"^\| (`[^|]+`) \|", manual, re.MULTILINE))
    assert sorted(re.findall(r"`([a-z-]+)`", first_cells)) == policy_names()


def test_every_policy_in_the_package_can_be_asked_for():
    modules = [import_module(found.name) for found in iter_modules(policies.__path__, f"{policies.__name__}.")]
    classes = [member for module in modules for member in vars(module).values() if isinstance(member, type)]
    named = {member.name: member for member in classes if issubclass(member, Policy) and hasattr(member, "name")}
    assert named == {name: policy_type(name) for name in policy_names()}


def test_parameters_may_arrive_as_text():
    params = read_parameters("kl-ucb", {"family": "poisson", "b": "2", "log_log": "true"})
    assert (params.family, params.b, params.log_log) == ("poisson", 2.0, True)


def test_settings_may_be_numbers_of_numpy():
    listener = Listener(Rules(k=np.int64(2), policy="cucbv", params={"c": np.logspace(-2, 0, 3)[0]}))
    restored = Listener.from_bytes(listener.to_bytes())
    assert (restored.rules.k, restored.policy.params.c) == (2, 0.01)


@pytest.mark.parametrize("value", ["nan", "inf", "-1", "many"])
@pytest.mark.parametrize("name", policy_names())
def test_every_number_is_bounded(name, value):
    defaults = read_parameters(name, {})
    for field in defaults.__struct_fields__:
        if isinstance(getattr(defaults, field), int | float):
            with pytest.raises(EarshotError, match=f"{name}.*{field}"):
                read_parameters(name, {field: value})


def test_an_unknown_parameter_or_policy_lists_the_real_ones():
    with pytest.raises(EarshotError, match=r"`alpha`.*Its parameters: a, c, b"):
        read_parameters("cucbv", {"alpha": 1})
    with pytest.raises(EarshotError, match=r"no policy named 'ucb'.*cucb, cucbv"):
        policy_type("ucb")


def test_relational_ts_refuses_too_many_accounts_but_runs_on_a_subset():
    accounts = [str(number) for number in range(501)]
    with pytest.raises(EarshotError, match=r"more than 500 accounts.*--max-accounts 500"):
        Listener(Rules(k=5, policy="relational-ts")).add(accounts)
    listener = Listener(Rules(k=5, policy="relational-ts", max_accounts=500))
    listener.add(accounts)
    assert listener.choose(0).known == 500
