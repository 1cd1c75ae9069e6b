import sys

from castiron._cli import main

sys.exit(main())
