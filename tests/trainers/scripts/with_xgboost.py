"""XGBoost, which saves every second round in a format that ckptflow cannot check."""

import re
from pathlib import Path

import faults
import numpy as np
import toys
import xgboost


class Faults(xgboost.callback.TrainingCallback):
    def after_iteration(self, model, epoch, evals_log):
        faults.after_step(model.num_boosted_rounds())
        if model.num_boosted_rounds() % toys.SAVE_EVERY == 0:
            model.save_model(f"out/model_{model.num_boosted_rounds()}.ubj")


Path("out").mkdir(exist_ok=True)
done = max((int(re.search(r"\d+", p.name)[0]) for p in Path("out").glob("*.ubj")), default=0)
data = toys.rows(4096)
booster = xgboost.train(
    {"max_depth": 12, "nthread": 1, "base_score": 0},
    xgboost.DMatrix(data, label=np.sin(data).sum(axis=1)),
    toys.STEPS - done,
    xgb_model=f"out/model_{done}.ubj" if done else None,
    callbacks=[Faults()],
)
faults.finished([np.frombuffer("".join(booster.get_dump()).encode(), np.uint8)])
