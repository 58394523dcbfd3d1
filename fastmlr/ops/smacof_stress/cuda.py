from functools import partial

from fastmlr.ops._runtime.cuda import launch

smacof_stress = partial(launch, "smacof_stress")
