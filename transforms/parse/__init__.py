"""From bytes to posts: containers, tables, lists, the platforms' records, times and identifiers."""
