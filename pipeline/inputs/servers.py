"""Keep a Mastodon server's deletions to its own posts, in a recording of several servers.

A deletion gives only a number, and each server has numbers of its own. But its file tells which server was read.
"""

from collections.abc import Sequence
from functools import partial

from pipeline.inputs.pieces import Piece, read_piece
from transforms.parse.platforms import mastodon
from transforms.posts import Deletion


def by_server(deletions: list[Deletion], pieces: Sequence[Piece]) -> list[Deletion]:
    """The deletions of some pieces, each kept to its own server where servers number their posts alike."""
    parts = [(piece.format, piece.file.name, partial(read_piece, piece)) for piece in pieces]
    return mastodon.keep_to_servers(deletions, parts)
