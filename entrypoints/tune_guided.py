"""`raysfda tune guided`, for `ray job submit -- python entrypoints/tune_guided.py [options]`."""

import sys

from raysfda.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["tune", "guided", *sys.argv[1:]]))
