"""`python -m gmcontrol`."""

from .cli import main

raise SystemExit(main())
