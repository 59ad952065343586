"""`fdpo train` for launchers: deepspeed launch/train.py --deepspeed ds_configs/zero3.json"""

import sys

from fdpo_ds.commands.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
