"""The one path by which samples become shards. It runs in a sidecar, and in the studio's import command."""
