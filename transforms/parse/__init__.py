"""From one record to posts: platforms, times and identifiers."""
