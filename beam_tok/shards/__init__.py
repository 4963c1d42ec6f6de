"""The output format: shards, receipts, the manifest and the dataset card."""
