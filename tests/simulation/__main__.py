import sys

from tests.simulation.soak import main

sys.exit(main())
