"""The live loop without Beam or Kafka: the messages on its topics, and the closing of a window."""
