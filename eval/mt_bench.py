"""`fdpo eval mt_bench` as a script. See docs/evaluation.md."""

import sys

from fdpo_ds.commands.cli import main

if __name__ == "__main__":
    main(["eval", "mt_bench", *sys.argv[1:]])
