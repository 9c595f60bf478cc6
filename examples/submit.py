"""Trains on a cluster, with settings given as key=value:

    ray submit cluster.yaml examples/submit.py -- algo=appo env=CartPole-v1 max_workers=32

With `out=s3://my-bucket/night resume=true`, the run outlives the cluster, and the same command
continues it.

`ray submit` uploads only this file, and runs it in the head's home folder, where the checkout is
`checkout/`. It does not quote arguments, so they must hold no spaces, brackets or quotes.
"""

import sys

import yaml

import rollick

if __name__ == "__main__":
    pairs = [argument.partition("=") for argument in sys.argv[1:]]
    settings = {key: yaml.safe_load(value) for key, _, value in pairs}
    resume = settings.pop("resume", False)
    if not isinstance(resume, bool):
        sys.exit("Error: `resume` is true or false, as in `out=night resume=true`.")
    try:
        result = rollick.train(settings=settings, resume=resume)
    except (rollick.UsageError, rollick.RunError) as error:
        sys.exit(f"Error: {error}")
    print(f"Run folder: {result.out}")
