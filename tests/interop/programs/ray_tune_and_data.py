import json
import os

import ray
from ray import tune

squares = ray.data.range(100).map_batches(lambda batch: {"id": batch["id"] ** 2}).sum("id")
tuner = tune.Tuner(
    lambda config: {"loss": abs(config["x"] - 2)},
    param_space={"x": tune.grid_search([1, 2, 3])},
    run_config=tune.RunConfig(storage_path=os.path.abspath("results")),
)
best = tuner.fit().get_best_result("loss", "min")
print(json.dumps({"squares": squares, "best": best.config["x"]}))
