"""Tokenizer files, engines and training."""
