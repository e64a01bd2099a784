"""Prints the directory of a dependency, which it may download: `postgres N` or `librdkafka`."""

import sys

from .downloads import Unavailable, fetch_newest_librdkafka, find_postgres_bin

try:
    match sys.argv[1:]:
        case ["postgres", version]:
            print(find_postgres_bin(int(version)))
        case ["librdkafka"]:
            print(fetch_newest_librdkafka())
        case _:
            sys.exit(__doc__)
except Unavailable as reason:
    sys.exit(str(reason))
