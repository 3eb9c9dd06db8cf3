"""For `python -m sparkinfer.cli`, and the file to give to spark-submit."""

import sys

from sparkinfer.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
