"""Keep a Mastodon server's deletions to its own posts, in a recording of several servers.

A deletion gives only a number, and each server has numbers of its own. But its file tells which server was read.
"""

from collections import defaultdict
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.inputs.pieces import Piece, read_piece
from transforms.posts import Deletion, Parsed


def by_server(deletions: list[Deletion], pieces: Sequence[Piece]) -> list[Deletion]:
    """The deletions of a recording. One whose number another server uses too is given the author that it means."""
    numbers = {deletion.id for deletion in deletions if deletion.id and not deletion.account}
    pieces = [piece for piece in pieces if numbers and piece.format == "mastodon"]
    firsts = {piece.file.name: piece for piece in reversed(pieces)}
    server_of = {name: _server(next(read_piece(piece), Parsed())) for name, piece in firsts.items()}
    if len(set(server_of.values()) - {None}) < 2:
        return deletions

    deleted_on = defaultdict[str | None, list[str | None]](list)
    holders = defaultdict[str | None, set[tuple[str | None, str]]](set)  # of each number: its servers and authors
    for piece in pieces:
        server, wanted = server_of[piece.file.name], pa.array(numbers, pa.string())
        for block in read_piece(piece):
            for deletion in block.deletions:
                deleted_on[deletion.id].append(server)
            is_named = pc.field("id").isin(wanted) | pc.field("original").isin(wanted) | pc.field("quoted").isin(wanted)
            for post in block.posts.filter(is_named).to_pylist():
                quoted = (post["attached_from"] or [""])[-1].removeprefix("@")
                for name, author in [("id", post["author"]), ("original", post["target"]), ("quoted", quoted)]:
                    holders[post[name]].update([(server, author)] if author else [])

    found = []
    for deletion in deletions:
        server = deleted_on[deletion.id].pop() if deleted_on[deletion.id] and not deletion.account else None
        own = {(place, author) for place, author in holders[deletion.id] if place in (server, None)}
        if server is None or own == holders[deletion.id]:
            found.append(deletion)
        else:  # if the recording lacks the post, it gets the id that a live study would have given it
            meant = [Deletion(deletion.id, author) for author in sorted({author for _, author in own})]
            found += meant or [Deletion(f"{server}/{deletion.id}", None)]
    return found


def _server(block: Parsed) -> str | None:
    """The server that was read, which leaves its own name out of its own accounts' handles."""
    profiles = block.profiles.to_pylist()
    servers = {row["account"].partition("@")[2] for row in profiles if "@" not in (row["handle"] or "@")} - {""}
    return servers.pop() if len(servers) == 1 else None
