import sys

from abyssal._cli.main import main

sys.exit(main())
