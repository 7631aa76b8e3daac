"""A site's side of the federation: ordinary local training, with no knowledge of marks or secrets."""
