from pipeline.connectors.capture import Watch
from pipeline.connectors.source import Interrupted, Watching
from transforms.windows.wire import Gap, Watched


def test_spans_and_gaps_cover_the_window_and_carry_on():
    watch = Watch(Interrupted(0, "starting"))
    for state in (Watching(10, frozenset("ab")), Watching(30, frozenset("bc")), Interrupted(60, "cut off")):
        watch.change(state)
    watch.change(Watching(70, frozenset("bc")))
    assert watch.cut(100) == (
        [Watched(["a"], [(10, 30)]), Watched(["b"], [(10, 60), (70, 100)]), Watched(["c"], [(30, 60), (70, 100)])],
        [Gap(0, 10, "starting"), Gap(60, 70, "cut off")],
    )
    watch.change(Interrupted(90, "reported late"))  # a sealed window cannot be changed
    assert watch.cut(200) == ([], [Gap(100, 200, "reported late")])
