from functools import partial

from fastmlr.ops._runtime.cuda import launch

dcca_penalty = partial(launch, "dcca_penalty")
