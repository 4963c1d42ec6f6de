"""An output folder: its shards, receipts, manifest and card, and reading it for training without Beam."""
