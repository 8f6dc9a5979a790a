"""`python -m jaxwm`."""

import sys

from jaxwm.main import main

sys.exit(main())
