"""`fdpo eval alpaca_eval` as a script. See docs/evaluation.md."""

import sys

from fdpo_ds.commands.cli import main

if __name__ == "__main__":
    main(["eval", "alpaca_eval", *sys.argv[1:]])
