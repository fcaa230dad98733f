import sys

from specjit._cache.cli.main import main

sys.exit(main())
