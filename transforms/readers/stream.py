"""Read files from first to last in this process."""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import groupby

from transforms.posts import Block
from transforms.readers.options import ReadOptions
from transforms.readers.pieces import Piece, plan, read_piece, require_posts

_REJECTS_TO_EXPLAIN = 20


def read_blocks(paths: Sequence[str], options: ReadOptions) -> Iterator[Block]:
    """Every block of every file, duplicates included. A file without a usable post is an error."""
    with tempfile.TemporaryDirectory(prefix="earshot-") as scratch:
        for _, block in read_pieces(plan(paths, options, scratch)):
            yield block


def read_pieces(pieces: Sequence[Piece]) -> Iterator[tuple[Piece, Block]]:
    for name, of_file in groupby(pieces, key=lambda piece: piece.name):
        posts, rest = 0, Block()
        for piece in of_file:
            for block in read_piece(piece):
                posts += len(block.posts)
                if not posts:
                    rest = Block.join([rest, block])
                    del rest.rejected[_REJECTS_TO_EXPLAIN:]
                yield piece, block
        require_posts(name, posts, rest)
