"""Read a user's own table, such as texts and their labels, from any path that posts can be read from."""

from collections.abc import Collection, Mapping, Sequence

from pipeline.inputs import content
from pipeline.inputs.paths import expand
from pipeline.store import files
from policy_state.errors import EarshotError
from transforms.parse.problems import Damaged
from transforms.parse.tables import table_columns


def read_columns(
    path: str, wanted: Mapping[str, Sequence[str]], encoding: str | None = None, optional: Collection[str] = ()
) -> dict[str, list[str]]:
    """Like `table_columns`, but also for a folder, an archive or a compressed file."""
    parts, workbooks = [], set()
    with files.scratch_folder() as scratch:
        for file in expand([path], scratch):
            if file.workbook and file.workbook in workbooks:
                continue
            workbooks.add(file.workbook)
            try:
                data = b"".join(content.chunks(file.path, file.name, content.compression_of(file.path)))
                if file.damage:
                    raise Damaged(file.damage)
            except Damaged as damage:
                raise EarshotError(f"{file.name}: {damage}.") from None
            parts.append(table_columns(data, file.name, wanted, None if file.workbook else encoding, optional))
    return {key: [cell for part in parts for cell in part[key]] for key in wanted if all(key in part for part in parts)}
