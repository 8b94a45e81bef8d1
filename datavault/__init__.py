"""DataVault: schemas, shards, storage and datasets. Importing this package loads nothing."""
