"""From files to posts in window order: paths, tables, lists and the disk sort."""
