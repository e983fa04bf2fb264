"""Each exporter's conventions: from its config to `Scheme`s, with its spellings as rows of data."""
