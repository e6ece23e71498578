"""Read the small files that define a topic, by path or by URL."""

import fsspec

from policy_state.errors import EarshotError
from transforms.parse.problems import MEGABYTE, check_expansion, weight


def read_file(path: str, if_absent: str, *, unpack: bool = False) -> bytes:
    """A whole file, by path or URL. `if_absent` is the error if there is none; `unpack` undoes a .gz or the like."""
    try:
        system, name = fsspec.url_to_fs(path)
        with system.open(name, compression="infer" if unpack else None) as file:
            parts, produced, size = [], 0, system.size(name)
            while part := file.read(MEGABYTE):
                parts.append(part)
                check_expansion(path, produced := produced + weight(part), size)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise EarshotError(if_absent) from None
    except EarshotError:
        raise
    except Exception as error:  # each file system and each decompressor has errors of its own
        raise EarshotError(f"Cannot read {path}: {error}") from None
    return b"".join(parts)
