"""`raysfda tune conmix`, for `ray job submit -- python entrypoints/tune_conmix.py [options]`."""

import sys

from raysfda.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["tune", "conmix", *sys.argv[1:]]))
