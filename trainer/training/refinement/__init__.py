"""Local refinement: trusted workers each train the live version on a segment of a dataset, and the studio merges."""
