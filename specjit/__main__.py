import sys

from specjit._cli.main import main

sys.exit(main())
