"""Cut a stream into windows and close each one, without Beam or Kafka."""
