"""`fdpo train` for launchers, without a checkout: deepspeed --module fdpo_ds.train --deepspeed zero3"""

import sys

from fdpo_ds.commands.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
