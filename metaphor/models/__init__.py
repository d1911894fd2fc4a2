"""A model's files, config and tokenizer. Nothing here loads weights."""
