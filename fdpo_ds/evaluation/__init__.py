"""Generation, the judge, and one file a benchmark."""
