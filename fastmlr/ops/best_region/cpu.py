from fastmlr.ops._runtime.cpu import module

best_region = module.best_region
best_region_backward = module.best_region_backward
