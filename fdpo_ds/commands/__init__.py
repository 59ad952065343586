"""One file for each `fdpo` command. Only this package parses flags or prints."""
