"""Map a spatial model's responses over whole images."""
