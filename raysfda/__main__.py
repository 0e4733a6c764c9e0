"""`python -m raysfda`."""

from raysfda.cli.main import main

raise SystemExit(main())
