"""Trains on a cluster, with settings given as key=value:

    ray submit cluster.yaml examples/submit.py -- algo=appo env=CartPole-v1 max_workers=32 \\
      out=s3://my-bucket/night resume=true

The run outlives the cluster, and the same command continues it. On a cloud's head, whose disk
`ray down` deletes, a run with no `out` is refused.

`ray submit` uploads only this file, and runs it in the head's home folder, where the checkout is
`checkout/`. It does not quote arguments, so they must hold no spaces, brackets or quotes.
"""

import sys

import rollick
from rollick.config.files import read_assignment

if __name__ == "__main__":
    try:
        settings = {k: x for text in sys.argv[1:] for k, x in read_assignment(text).items()}
        resume = settings.pop("resume", False)
        if not isinstance(resume, bool):
            sys.exit("Error: `resume` is true or false, as in `out=night resume=true`.")
        result = rollick.train(settings=settings, resume=resume)
    except (rollick.UsageError, rollick.RunError) as error:
        sys.exit(f"Error: {error}")
    print(f"Run folder: {result.out}")
