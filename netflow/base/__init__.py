"""What every layer uses: errors, the wire codec, CIDs, the disk, seams, rate limits and task helpers."""
