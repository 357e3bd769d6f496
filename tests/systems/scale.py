"""`make test` runs a sample of these tests. `make crash-matrix` runs them whole."""

import os

WHOLE = os.environ.get("RETINUE_TEST_WHOLE") == "1"
