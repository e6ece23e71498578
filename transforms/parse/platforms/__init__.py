"""One module a platform. Each turns the bytes of one of its JSON records into what the record holds."""
