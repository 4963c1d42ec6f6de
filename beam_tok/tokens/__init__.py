"""Turning documents into rows of token ids: tokenizer files, engines, training, chat templates and packing."""
