from fastmlr.ops._runtime.cpu import module

smacof_stress = module.smacof_stress
