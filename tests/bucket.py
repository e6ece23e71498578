"""An object store that is reached by URL and kept in memory."""

import io

import fsspec

PREFIX = "bucket://"


class Bucket(fsspec.AbstractFileSystem):
    """Like a cloud's store, it knows only objects and their prefixes."""

    protocol = PREFIX.removesuffix("://")
    objects = {}  # noqa: RUF012

    def ls(self, path, detail=True, **_):
        path, found = self._strip_protocol(path), {}
        for url, data in list(self.objects.items()):
            name = url.removeprefix(PREFIX)
            if name == path or name.startswith(inside := f"{path}/".lstrip("/")):
                entry = name if name == path else inside + name.removeprefix(inside).partition("/")[0]
                kind, size = ("file", len(data)) if entry == name else ("directory", 0)
                found[entry] = {"name": entry, "type": kind, "size": size}
        if not found:
            raise FileNotFoundError(path)
        return list(found.values()) if detail else list(found)

    def cat_file(self, path, start=None, end=None, **_):
        try:
            return self.objects[self.unstrip_protocol(path)][start:end]
        except KeyError:
            raise FileNotFoundError(path) from None

    def pipe_file(self, path, value, mode="overwrite", **_):
        url, data = self.unstrip_protocol(path), bytearray(value)
        if mode == "create" and self.objects.setdefault(url, data) is not data:
            raise FileExistsError(path)
        self.objects[url] = bytes(value)

    def put_file(self, lpath, rpath, **_):
        with open(lpath, "rb") as file:
            self.pipe_file(rpath, file.read())

    def cp_file(self, path1, path2, **_):
        self.pipe_file(path2, self.cat_file(path1))

    def rm_file(self, path):
        self.objects.pop(self.unstrip_protocol(path), None)

    def _open(self, path, mode="rb", **_):
        assert mode == "rb"
        return io.BytesIO(self.cat_file(path))


fsspec.register_implementation(Bucket.protocol, Bucket, clobber=True)
