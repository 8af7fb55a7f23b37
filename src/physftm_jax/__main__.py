"""`python -m physftm_jax` is the `physftm` command."""

import sys

from physftm_jax.cli.main import main

sys.exit(main())
