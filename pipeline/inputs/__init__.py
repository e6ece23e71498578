"""From the paths that a user names to posts: finding files, settling how each is read, and putting posts in order."""
