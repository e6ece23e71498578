"""Read the small files that define a topic, by path or by URL."""

import fsspec

from policy_state.errors import EarshotError


def read_file(path: str, if_absent: str, *, unpack: bool = False) -> bytes:
    """The whole file. `if_absent` is the error for a path that names none; `unpack` undoes a .gz or the like."""
    try:
        system, name = fsspec.url_to_fs(path)
        with system.open(name, compression="infer" if unpack else None) as file:
            content: bytes = file.read()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise EarshotError(if_absent) from None
    except Exception as error:  # each file system and each decompressor has errors of its own
        raise EarshotError(f"Cannot read {path}: {error}") from None
    return content
