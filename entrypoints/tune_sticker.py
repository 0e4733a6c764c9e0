"""`raysfda tune sticker`, for `ray job submit -- python entrypoints/tune_sticker.py [options]`."""

import sys

from raysfda.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["tune", "sticker", *sys.argv[1:]]))
