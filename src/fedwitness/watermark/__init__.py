"""Keys, and the two marks of a copy: its code and its client's triggers. Pure torch: no Flower, no files."""
