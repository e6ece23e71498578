"""A connector of your own, in any language, which writes the posts topic itself."""

from collections.abc import Sequence

from pipeline.connectors.source import Event, Source, SourceContext, SourceSettings
from policy_state.errors import EarshotError


class ExternalSettings(SourceSettings, tag="external", frozen=True):
    pass


class External(Source):
    sees_everyone = True  # its seals say what it really showed

    def poll(self, timeout: float) -> Sequence[Event]:
        raise EarshotError("This study has an external connector. Run that, with `earshot run` and `earshot archive`.")

    def follow(self, accounts: frozenset[str]) -> None:
        self.poll(0)


def open_source(settings: ExternalSettings, context: SourceContext) -> Source:
    return External()
