"""Read the small files that define a topic, by path or by URL."""

import fsspec

from policy_state.errors import EarshotError


def read_file(path: str, if_absent: str) -> bytes:
    """The whole file. `if_absent` is the error for a path that names none."""
    try:
        system, name = fsspec.url_to_fs(path)
        content: bytes = system.cat_file(name)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise EarshotError(if_absent) from None
    except (ImportError, ValueError) as error:  # a kind of URL that nothing installed can open
        raise EarshotError(f"Cannot read {path}: {error}") from None
    return content
