"""Convert instances to requests, and responses to output rows. All handling of labels is in this package."""
