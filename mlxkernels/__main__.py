"""`python -m mlxkernels`."""

import sys

from mlxkernels.cli import main

sys.exit(main())
