"""Keys, triggers, decoder and injection. Pure torch: no Flower, no files."""
