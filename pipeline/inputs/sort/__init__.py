"""Put recorded posts in window order on disk, however many there are."""
