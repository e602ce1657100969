"""Several RL runs in one launch, because starting the ranks takes longer than the runs."""

import json
import sys

from larm.common.registry import import_modules
from larm.training.rl import train_rl
from tests.support import configured

if __name__ == "__main__":
    for words in json.loads(sys.argv[1]):
        config = configured(*words)
        import_modules(config.imports)
        train_rl(config)
