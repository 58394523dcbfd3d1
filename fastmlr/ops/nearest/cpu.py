from fastmlr.ops._runtime.cpu import module

nearest = module.nearest
