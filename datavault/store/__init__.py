"""Blobs on one disk, for an edge and for the studio's mirror alike."""
