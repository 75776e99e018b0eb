import sys

from .probe import main

sys.exit(min(main(sys.argv[1:]), 1))
