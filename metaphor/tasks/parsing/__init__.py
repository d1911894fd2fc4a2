"""Extract labels and paraphrases from response text."""
