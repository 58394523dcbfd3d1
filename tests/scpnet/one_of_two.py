"""Run by torchrun: trains, and saves what each process saw. Imported, it does so for one."""

import json
import sys
from unittest import mock

import torch

import fastmlr
from fastmlr.scpnet._training import Trainer


def observe_run(photo_list, settings):
    """The gradients and thresholds of every step, and the model's history, metrics and scores."""
    seen, step = {"gradients": [], "thresholds": []}, Trainer.step

    def observed_step(trainer, *arguments):
        terms = step(trainer, *arguments)
        trained = [x for x in trainer.network.parameters() if x.requires_grad]
        seen["gradients"].append(torch.cat([x.grad.flatten() for x in trained]))
        seen["thresholds"].append(trainer.objective.bank.thresholds())
        return terms

    photos = fastmlr.data.load_images(photo_list)
    with mock.patch.object(Trainer, "step", observed_step):
        model = fastmlr.SCPNet(photos.class_names, **settings).fit(photos.single_positive(), photos)
    scores = torch.tensor(model.predict_proba(photos))
    return seen | {"history": model.history_, "metrics": model.metrics_, "scores": scores}


if __name__ == "__main__":
    photo_list, runs, folder = sys.argv[1:]
    results = [observe_run(photo_list, settings) for settings in json.loads(runs)]
    torch.save(results, f"{folder}/{torch.distributed.get_rank()}.pt")
    torch.distributed.destroy_process_group()
