"""Sources of posts, and the loop that writes them to Kafka and seals each window."""
