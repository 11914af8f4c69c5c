import os
import sys

import ray

ray.init(f"ray://{sys.argv[1]}")
print("ran in job", ray.get(ray.remote(lambda: os.environ["PRORATA_JOB_ID"]).remote()))
