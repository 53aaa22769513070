import sys

from tools.networks.command import main

sys.exit(main())
