"""Task files: finding them, reading them, checking their rows, tokenising and ordering them."""
