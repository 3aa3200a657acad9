"""The vision towers, which turn an image's pixels into embeddings for the decoder."""
