"""What the compiler works out about ops: indices, maps, tiles and products."""
